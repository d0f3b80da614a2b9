# Reads the build options, and sets build_cpu, build_cuda, the CUDA compiler and its architectures.
# With AUTO, a machine that cannot build a module still installs, and the reason goes in its place.

function(settle module option problem)
  string(TOUPPER "${${option}}" mode)
  if(NOT mode MATCHES "^(AUTO|ON|OFF)$")
    message(FATAL_ERROR "${option} must be AUTO, ON or OFF, got '${mode}'")
  endif()
  set(build_${module} OFF PARENT_SCOPE)
  if(mode STREQUAL "OFF")
    return()
  elseif(problem STREQUAL "")
    set(build_${module} ON PARENT_SCOPE)
  elseif(mode STREQUAL "ON")
    message(FATAL_ERROR "${option} is ON, but ${problem}")
  else()
    message(STATUS "Leaving out jaxops._${module}: ${problem}")
    file(WRITE ${CMAKE_BINARY_DIR}/_${module}.missing "${problem}")
    install(FILES ${CMAKE_BINARY_DIR}/_${module}.missing DESTINATION jaxops)
  endif()
endfunction()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
set(host_problem "there was no C++ compiler")
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
  set(host_problem "")
  if(NOT Python_FOUND)
    set(host_problem "Python's headers were not installed")
  endif()
endif()

# The CPU kernels use the vector notation of these compilers.
set(least_GNU 12)
set(least_Clang 16)
set(least_AppleClang 16)
set(least ${least_${CMAKE_CXX_COMPILER_ID}})
set(cpu_problem "${host_problem}")
if(NOT host_problem AND NOT (least AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL least))
  string(CONCAT cpu_problem "the compiler was ${CMAKE_CXX_COMPILER_ID} "
    "${CMAKE_CXX_COMPILER_VERSION}, and the kernels need GCC 12 or Clang 16")
endif()
settle(cpu JAXOPS_CPU "${cpu_problem}")

execute_process(
  COMMAND ${Python_EXECUTABLE} ${CMAKE_SOURCE_DIR}/tools/choose_cuda.py
    "JAXOPS_CUDA=${JAXOPS_CUDA}" "JAXOPS_NVCC=${JAXOPS_NVCC}"
    "CMAKE_CUDA_COMPILER=${CMAKE_CUDA_COMPILER}"
    "CMAKE_CUDA_ARCHITECTURES=${CMAKE_CUDA_ARCHITECTURES}"
  OUTPUT_VARIABLE choice COMMAND_ERROR_IS_FATAL ANY)
string(JSON cuda_problem GET "${choice}" problem)
if(host_problem)
  set(cuda_problem "${host_problem}")
endif()
settle(cuda JAXOPS_CUDA "${cuda_problem}")
if(build_cuda)
  string(JSON CMAKE_CUDA_COMPILER GET "${choice}" nvcc)
  string(JSON CMAKE_CUDA_ARCHITECTURES GET "${choice}" architectures)
endif()
