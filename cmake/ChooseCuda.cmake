# Reads JAXOPS_CUDA and JAXOPS_NVCC. Sets build_cuda, the architectures, and a toolkit's compiler.

string(TOUPPER "${JAXOPS_CUDA}" JAXOPS_CUDA)
if(NOT JAXOPS_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "JAXOPS_CUDA must be AUTO, ON or OFF, got '${JAXOPS_CUDA}'")
endif()
string(TOUPPER "${JAXOPS_NVCC}" JAXOPS_NVCC)
if(NOT JAXOPS_NVCC MATCHES "^(AUTO|PYPI)$")
  message(FATAL_ERROR "JAXOPS_NVCC must be AUTO or PYPI, got '${JAXOPS_NVCC}'")
endif()

# tools/build_backend.py looks in the same places.
if(JAXOPS_NVCC STREQUAL "PYPI")
  set(CMAKE_CUDA_COMPILER "")  # PythonPackages.cmake finds it.
elseif(NOT CMAKE_CUDA_COMPILER AND NOT "$ENV{CUDACXX}" STREQUAL "")
  set(CMAKE_CUDA_COMPILER $ENV{CUDACXX})
elseif(NOT CMAKE_CUDA_COMPILER)
  find_program(toolkit_nvcc nvcc PATHS /usr/local/cuda/bin NO_CMAKE_SYSTEM_PATH NO_CACHE)
  if(toolkit_nvcc)
    set(CMAKE_CUDA_COMPILER ${toolkit_nvcc})
  endif()
endif()

set(build_cuda ${JAXOPS_CUDA})
set(default_architectures 80-real 90)  # 90 brings PTX too, for later GPUs
if(JAXOPS_CUDA STREQUAL "AUTO")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${capabilities}")
  if(failed OR NOT capabilities OR NOT (CMAKE_CUDA_COMPILER OR JAXOPS_NVCC STREQUAL "PYPI"))
    set(build_cuda OFF)
  else()
    set(build_cuda ON)
    list(REMOVE_DUPLICATES capabilities)
    list(TRANSFORM capabilities REPLACE "([0-9]+)\\.([0-9])" "\\1\\2-real"
      OUTPUT_VARIABLE default_architectures)
  endif()
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES ${default_architectures})
endif()
message(STATUS "JAXOPS_CUDA=${JAXOPS_CUDA}: the CUDA module is ${build_cuda}")
