# Builds moe_ops._C (the planner, and with MOE_CUDA the CUDA kernels) and moe_ops._cpu. Neither links against torch or
# the driver. setup.py runs this.
cmake_minimum_required(VERSION 3.26)
project(moe_ops LANGUAGES CXX)

option(MOE_CUDA "Build the CUDA kernels" OFF)
option(MOE_STRICT "Fail if ptxas spills a register or serialises a wgmma in the Hopper kernels" OFF)
set(MOE_ARCHITECTURES "80" CACHE STRING "GPUs to build for. A suffix of -virtual gives PTX alone.")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB planner CONFIGURE_DEPENDS csrc/plan/*.cpp)
pybind11_add_module(_C NO_EXTRAS csrc/python/planner.cpp ${planner})
set_source_files_properties(csrc/python/planner.cpp PROPERTIES COMPILE_OPTIONS -O1)  # it is long, and runs once a plan

add_subdirectory(csrc/cpu)

if(MOE_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # each source names its own
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)

  # The portable kernels have three forms of PTX, and each GPU's code is assembled from the latest that it can take.
  # The PTX goes along too, for GPUs that are not in the list.
  foreach(entry IN LISTS MOE_ARCHITECTURES)
    string(REGEX MATCH "^[0-9]+" number "${entry}")
    foreach(candidate 75 80 90)
      if(number GREATER_EQUAL candidate)
        set(ptx compute_${candidate})
      endif()
    endforeach()
    list(APPEND targets "-gencode=arch=${ptx},code=${ptx}")
    if(NOT entry MATCHES "-virtual$")
      list(APPEND targets "-gencode=arch=${ptx},code=sm_${number}")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES targets)

  file(GLOB hopper CONFIGURE_DEPENDS csrc/cuda/gemm/sm90/*.cu csrc/cuda/routing/prepare_input.cu)
  file(GLOB_RECURSE portable CONFIGURE_DEPENDS csrc/cuda/*.cu)
  list(REMOVE_ITEM portable ${hopper})
  set_source_files_properties(${portable} PROPERTIES COMPILE_OPTIONS "${targets}")
  set_source_files_properties(${hopper} PROPERTIES
    COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a;-Xptxas=--warn-on-spills")
  if("90a" IN_LIST MOE_ARCHITECTURES)
    add_library(kernels OBJECT ${hopper} ${portable})
    target_compile_definitions(_C PRIVATE MOE_CUDA MOE_HOPPER=1)
  else()
    add_library(kernels OBJECT csrc/cuda/no_hopper.cpp ${portable})
    target_compile_definitions(_C PRIVATE MOE_CUDA MOE_HOPPER=0)
  endif()
  target_include_directories(kernels PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_options(kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")
  if(MOE_STRICT)
    set_target_properties(kernels PROPERTIES
      CUDA_COMPILER_LAUNCHER "${Python_EXECUTABLE};${CMAKE_CURRENT_SOURCE_DIR}/csrc/strict_nvcc.py")
  endif()

  target_sources(_C PRIVATE csrc/python/launches.cpp csrc/python/backward.cpp csrc/cuda/run.cpp)
  target_link_libraries(_C PRIVATE kernels)
  target_link_options(_C PRIVATE -s -Wl,--exclude-libs,ALL)  # the static runtime stays apart from torch's
endif()
