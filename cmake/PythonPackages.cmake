# Finds what comes from Python packages: XLA's FFI headers and nanobind.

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
