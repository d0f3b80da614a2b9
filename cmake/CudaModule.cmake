# jaxops._cuda

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # so that the module imports without a driver
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
if(CMAKE_CUDA_COMPILER MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
  # PyPI's packages keep their libraries in lib, and nvcc looks in lib64. Once this variable is
  # set, CMake no longer reads CUDAFLAGS.
  string(APPEND CMAKE_CUDA_FLAGS " $ENV{CUDAFLAGS} -L${CMAKE_MATCH_1}/lib")
endif()
enable_language(CUDA)
message(STATUS "Compiling for ${CMAKE_CUDA_ARCHITECTURES} with ${CMAKE_CUDA_COMPILER}")
add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>)

add_library(jaxops_cuda_kernels STATIC
  src/broadcast/cuda/engine.cc
  src/broadcast/cuda/kernels.cu
  src/broadcast/cuda/layout.cc
  src/broadcast/cuda/plan.cc
  src/cuda/branch.cc
  src/cuda/compiled.cc
  src/cuda/device_check.cu
  src/cuda/occupier.cu
  src/cuda/sort.cu
  src/loop/cuda/engine.cc
  src/recurrence/cuda/capacity.cc
  src/recurrence/cuda/engine.cc
  src/recurrence/cuda/plan.cc
  src/recurrence/cuda/user_kernels.cc
  src/rows/cuda/atomic_sum.cu
  src/rows/cuda/attention.cu
  src/rows/cuda/dot.cu
  src/rows/cuda/duplicates.cu
  src/rows/cuda/grouping.cu
  src/rows/cuda/map.cu
  src/rows/cuda/offsets.cu
  src/rows/cuda/optimizer.cu
  src/rows/cuda/plan.cu
  src/rows/cuda/ties.cu
  src/rows/cuda/tiles.cu
  src/rows/cuda/walk_plan.cc
  src/scan/cuda/engine.cc
  src/scan/cuda/kernels.cu
  src/scan/cuda/plan.cc)
foreach(element __half __nv_bfloat16 float double int32_t int64_t)
  add_library(rows_${element} OBJECT src/rows/cuda/by_rows.cu src/rows/cuda/kernels.cu)
  target_compile_definitions(rows_${element} PRIVATE JAXOPS_ELEMENT=${element})
  target_sources(jaxops_cuda_kernels PRIVATE $<TARGET_OBJECTS:rows_${element}>)
endforeach()
foreach(precision kFloat16 kBFloat16 kTf32 kFloat32 kFloat64)
  add_library(recurrence_${precision} OBJECT src/recurrence/cuda/kernels.cu)
  target_compile_definitions(recurrence_${precision} PRIVATE JAXOPS_PRECISION=${precision})
  target_sources(jaxops_cuda_kernels PRIVATE $<TARGET_OBJECTS:recurrence_${precision}>)
endforeach()
target_include_directories(jaxops_cuda_kernels SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

nanobind_add_module(_cuda NB_STATIC NOMINSIZE src/ffi/cuda_module.cc src/ffi/cuda_probes.cc)
target_link_libraries(_cuda PRIVATE jaxops_cuda_kernels ${CMAKE_DL_LIBS})
# Keeps our CUDA runtime apart from the one that JAX loads.
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
target_include_directories(_cuda SYSTEM PRIVATE ${XLA_FFI_INCLUDE_DIR})
string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
target_compile_definitions(_cuda PRIVATE JAXOPS_CUDA_ARCHITECTURES="${architectures}")

install(TARGETS _cuda LIBRARY DESTINATION jaxops)
# NVRTC compiles users' cells and loops from these.
install(DIRECTORY src/core src/cuda src/loop src/recurrence DESTINATION jaxops/include
  FILES_MATCHING PATTERN *.h PATTERN *.cuh PATTERN cpu EXCLUDE)
