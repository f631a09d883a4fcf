cmake_minimum_required(VERSION 3.18...4.5)
project(offload LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

include(CheckCXXCompilerFlag)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_package(OpenMP)

nanobind_add_module(_native NOMINSIZE
  csrc/module.cpp
  csrc/module_steps.cpp
  csrc/io/read_queue.cpp
  csrc/io/transfer.cpp
  csrc/kernels/adamw.cpp
  csrc/kernels/attention.cpp
  csrc/kernels/levels.cpp
  csrc/kernels/mixture.cpp
  csrc/kernels/neurons.cpp
  csrc/kernels/portable.cpp
  csrc/kernels/product.cpp
  csrc/kernels/signs.cpp
  csrc/kernels/view.cpp
  csrc/steps/program.cpp
  csrc/steps/small_steps.cpp
  csrc/steps/weight_steps.cpp)
# Nothing reads errno or the floating-point flags. Keeping them would stop loops being vectorised.
target_compile_options(_native PRIVATE -O3 -fno-trapping-math -fno-math-errno -Wall -Wextra -Wno-psabi)
target_link_libraries(_native PRIVATE Threads::Threads)

# torch is imported first, so libgomp.so.1 resolves to its copy and both use one thread pool.
if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "No OpenMP: the kernels will use one thread")
endif()

# Only a level's own file gets its flags; levels.cpp chooses among them at run time.
function(add_level name)
  target_sources(_native PRIVATE csrc/kernels/${name}.cpp)
  set_source_files_properties(csrc/kernels/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  # GCC 12 warns about its own AVX-512 headers.
  set(avx512 -mavx512f -mavx512bw -mavx512vl -mfma -mf16c -Wno-uninitialized
      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_level(avx2 -mavx2 -mfma -mf16c)
  add_level(avx512 ${avx512})
  add_level(avx512_vnni ${avx512} -mavx512vnni)
  target_compile_definitions(_native PRIVATE OFFLOAD_X86)
  check_cxx_compiler_flag(-mavx512bf16 HAS_AVX512_BF16)
  if(HAS_AVX512_BF16)
    add_level(avx512_bf16 ${avx512} -mavx512bf16)
    target_compile_definitions(_native PRIVATE OFFLOAD_AVX512_BF16)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_level(neon)
  target_compile_definitions(_native PRIVATE OFFLOAD_NEON)
endif()

install(TARGETS _native LIBRARY DESTINATION offload)
