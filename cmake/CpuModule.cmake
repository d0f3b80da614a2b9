# jaxops._cpu

set(JAXOPS_SANITIZE "" CACHE STRING "Sanitizers for the CPU module, such as address,undefined")

nanobind_add_module(_cpu NB_STATIC NOMINSIZE NOSTRIP
  src/cpu/threads.cc src/ffi/cpu_module.cc src/rows/cpu/indices.cc src/rows/cpu/grouping.cc)
target_include_directories(_cpu SYSTEM PRIVATE ${XLA_FFI_INCLUDE_DIR})

# Integer sums wrap, as in JAX.
set_source_files_properties(src/rows/cpu/dot.cc src/rows/cpu/map.cc PROPERTIES COMPILE_OPTIONS -fwrapv)
# Nothing reads errno or the floating-point flags, and the compiler vectorises more if it knows that.
set(options -O2 -ftree-vectorize -ffp-contract=fast -fno-math-errno -fno-trapping-math
  -fno-strict-aliasing -Wno-psabi)
if(JAXOPS_SANITIZE)
  list(APPEND options -Og -g1 -fsanitize=${JAXOPS_SANITIZE} -fno-sanitize-recover=all)
  target_link_options(_cpu PRIVATE -fsanitize=${JAXOPS_SANITIZE})
endif()
target_compile_options(_cpu PRIVATE ${options})

set(levels kPortable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  list(APPEND levels kAvx2 kAvx512)
  set(flags_kAvx2 -mavx2 -mfma -mf16c)
  set(flags_kAvx512 ${flags_kAvx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  target_compile_definitions(_cpu PRIVATE JAXOPS_X86_LEVELS)
endif()
# Of an inline function that several levels hold, the linker keeps the first copy. So they are linked
# from the lowest up, and none gets instructions that it lacks.
foreach(level ${levels})
  add_library(cpu_${level} OBJECT src/broadcast/cpu/engine.cc src/recurrence/cpu/engine.cc
    src/rows/cpu/attention.cc src/rows/cpu/dot.cc src/rows/cpu/map.cc src/rows/cpu/optimizer.cc
    src/rows/cpu/ties.cc src/scan/cpu/engine.cc)
  target_compile_definitions(cpu_${level} PRIVATE JAXOPS_LEVEL=${level})
  target_compile_options(cpu_${level} PRIVATE ${options} ${flags_${level}})
  target_link_libraries(_cpu PRIVATE $<TARGET_OBJECTS:cpu_${level}>)
  add_dependencies(_cpu cpu_${level})
endforeach()

install(TARGETS _cpu LIBRARY DESTINATION jaxops)
