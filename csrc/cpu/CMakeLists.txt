# Builds moe_ops._cpu, which needs no nvcc and does not link torch. The parent finds Python and pybind11.
pybind11_add_module(_cpu NO_EXTRAS bindings.cpp gemm.cpp layer.cpp route.cpp isa/portable.cpp)
# Loops that matter are unrolled by hand. With contraction off, each instance of a template rounds as the source says.
target_compile_options(_cpu PRIVATE -O2 -ffp-contract=off -Wno-psabi)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(_cpu PRIVATE isa/avx2.cpp isa/avx512.cpp)
  target_compile_definitions(_cpu PRIVATE MOE_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  set_source_files_properties(isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(isa/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx2};-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl")
endif()

# On Linux, torch has loaded libgomp.so.1 before this module asks for it, so the two share one team of threads.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND AND NOT APPLE)  # there a second copy of the runtime aborts the process
  target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()
