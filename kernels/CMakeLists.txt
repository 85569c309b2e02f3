cmake_minimum_required(VERSION 3.20...4.0)
project(ptq_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# A body for another architecture compiles to nothing. NOMINSIZE keeps nanobind from passing -Os.
nanobind_add_module(_native NOMINSIZE
  module.cpp dispatch.cpp quantize_error.cpp
  bodies/avx2.cpp bodies/avx512.cpp bodies/neon.cpp bodies/portable.cpp)
# Only calibration needs the products.
nanobind_add_module(_products NOMINSIZE
  products/module.cpp products/avx2.cpp products/vnni.cpp products/portable.cpp)

if(MSVC)
  set(avx2_flags /arch:AVX2)
  set(avx512_flags /arch:AVX512)
  set(vnni_flags /arch:AVX512)
  set(float_flags /fp:precise)
else()
  set(avx2_flags -mavx2 -mfma)
  set(avx512_flags -mavx512f -mavx512bw)
  set(vnni_flags ${avx512_flags} -mavx512vnni)
  # The source says where a multiply and an add fuse, so that every compiler gives the same bits.
  set(float_flags -ffp-contract=off -fno-math-errno)
endif()

foreach(module _native _products)
  target_include_directories(${module} PRIVATE .)
  target_link_libraries(${module} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  target_compile_options(${module} PRIVATE ${float_flags})
endforeach()

include(CheckCXXSourceCompiles)
check_cxx_source_compiles("
  #if !defined(__x86_64__) && !defined(_M_X64)
  #error not x86-64
  #endif
  int main() {}" PTQ_TARGETS_X86_64)
if(PTQ_TARGETS_X86_64)
  set_source_files_properties(bodies/avx2.cpp products/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2_flags}")
  set_source_files_properties(bodies/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512_flags}")
  set_source_files_properties(products/vnni.cpp PROPERTIES COMPILE_OPTIONS "${vnni_flags}")
endif()

install(TARGETS _native _products LIBRARY DESTINATION ptq_cli/kernel)

file(GLOB presets CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/../configs/*.yaml")
install(FILES ${presets} DESTINATION ptq_cli/configs)

# NVRTC compiles the CUDA bodies on the user's machine, from these.
install(FILES cuda/quantize_error.cu cuda/search_vectors.cu cuda/sweep.cu lanes/cuda.h
  body.h inline.h rounding.h rules.h sweep_job.h vector_job.h vector_rules.h
  DESTINATION ptq_cli/cuda_sources)
