# Builds moe_ops._C, which links against neither torch nor the driver. setup.py runs this.
cmake_minimum_required(VERSION 3.26)
set(CMAKE_CUDA_ARCHITECTURES OFF)  # each source names its own below
project(moe_ops LANGUAGES CXX CUDA)

set(MOE_ARCHITECTURES "75;80;90a" CACHE STRING "GPUs to build for. A suffix of -virtual gives PTX alone.")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

find_package(CUDAToolkit REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

foreach(entry IN LISTS MOE_ARCHITECTURES)
  string(REPLACE "-virtual" "" number "${entry}")
  if(entry STREQUAL number)
    list(APPEND targets "-gencode=arch=compute_${number},code=sm_${number}")
  endif()
  if(NOT entry STREQUAL number OR number STREQUAL "80")  # the driver compiles this for later GPUs
    list(APPEND targets "-gencode=arch=compute_${number},code=compute_${number}")
  endif()
endforeach()

set(portable csrc/cuda/gemm/gemv/kernel.cu csrc/cuda/gemm/streaming/kernel.cu csrc/cuda/routing/sort.cu csrc/cuda/routing/list_tiles.cu csrc/cuda/routing/combine.cu)
set_source_files_properties(${portable} PROPERTIES COMPILE_OPTIONS "${targets}")
pybind11_add_module(_C NO_EXTRAS csrc/bindings.cpp ${portable})

if("90a" IN_LIST MOE_ARCHITECTURES)
  set(hopper csrc/cuda/gemm/sm90/bf16.cu csrc/cuda/gemm/sm90/fp16.cu csrc/cuda/routing/prepare_input.cu csrc/cuda/gemm/sm90/wgrad.cu)
  set_source_files_properties(${hopper} PROPERTIES COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a;-Xptxas=--warn-on-spills")
  set_source_files_properties(csrc/bindings.cpp PROPERTIES COMPILE_DEFINITIONS MOE_HOPPER)
  target_sources(_C PRIVATE ${hopper})
endif()

target_include_directories(_C PRIVATE csrc ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(_C PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")
target_link_options(_C PRIVATE -s -Wl,--exclude-libs,ALL)  # the static runtime stays apart from torch's
set_target_properties(_C PROPERTIES
  CUDA_COMPILER_LAUNCHER "${Python_EXECUTABLE};${CMAKE_CURRENT_SOURCE_DIR}/csrc/strict_nvcc.py")
