# Finds what comes from Python packages: XLA's FFI headers, nanobind, and nvcc if there is no toolkit.

function(find_python_package name result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "from importlib.util import find_spec; print([*find_spec('${name}').submodule_search_locations][0])"
    OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${directory}" PARENT_SCOPE)
endfunction()

find_python_package(jaxlib jaxlib_directory)
if(NOT jaxlib_directory)
  message(FATAL_ERROR "jaxops needs jaxlib's headers: install jaxlib, or build with isolation")
endif()
set(XLA_FFI_INCLUDE_DIR ${jaxlib_directory}/include)

find_python_package(nanobind nanobind_ROOT)

if(build_cuda AND NOT CMAKE_CUDA_COMPILER)
  find_python_package(nvidia.cu13 pypi_cuda)
  if(NOT EXISTS "${pypi_cuda}/bin/nvcc")
    message(FATAL_ERROR "The CUDA module needs nvcc: build with isolation, or set CUDACXX and "
      "leave JAXOPS_NVCC at AUTO")
  endif()
  set(CMAKE_CUDA_COMPILER ${pypi_cuda}/bin/nvcc)
  # The wheels keep their libraries in lib, and nvcc looks in lib64.
  string(APPEND CMAKE_CUDA_FLAGS " -L${pypi_cuda}/lib")
endif()
