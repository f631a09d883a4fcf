#The sources and flags of the core, without its Python bindings.
include(CheckCXXCompilerFlag)
find_package(Threads REQUIRED)

set(OFFLOAD_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")

#torch is imported first, and the core must use its OpenMP runtime : two pools would fight.
function(share_openmp target)
  if(APPLE)
#A second libomp aborts the process.So none is linked, and the loader finds torch's.
    target_compile_options(${target} PRIVATE "SHELL:-Xclang -fopenmp")
    target_link_options(${target} PRIVATE "SHELL:-undefined dynamic_lookup")
    return()
  endif()
  find_package(OpenMP)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX) # libgomp.so.1 is torch's by then
  else()
    message(WARNING "No OpenMP: the kernels will use one thread")
  endif()
endfunction()

#Only an ISA's own file gets its flags; isa.cpp chooses among them at run time.
function(add_isa target name)
  set(source ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels/${name}.cpp)
  target_sources(${target} PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

function(add_isas target)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
#GCC 12 warns about its own AVX - 512 headers.
    set(avx512 -mavx512f -mavx512bw -mavx512vl -mfma -mf16c -Wno-uninitialized
        $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
    add_isa(${target} avx2 -mavx2 -mfma -mf16c)
    add_isa(${target} avx512 ${avx512})
    add_isa(${target} avx512_vnni ${avx512} -mavx512vnni)
    target_compile_definitions(${target} PRIVATE OFFLOAD_X86)
    check_cxx_compiler_flag(-mavx512bf16 HAS_AVX512_BF16)
    if(HAS_AVX512_BF16)
      add_isa(${target} avx512_bf16 ${avx512} -mavx512bf16)
      target_compile_definitions(${target} PRIVATE OFFLOAD_AVX512_BF16)
    endif()
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_isa(${target} neon)
    target_compile_definitions(${target} PRIVATE OFFLOAD_NEON)
  endif()
endfunction()

function(add_core target)
  set(root ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  file(GLOB sources CONFIGURE_DEPENDS
    ${root}/experts/*.cpp ${root}/io/*.cpp ${root}/kernels/*.cpp ${root}/steps/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/(avx|neon)[^/]*$") # add_isas chooses among these
  target_sources(${target} PRIVATE ${sources})
  target_compile_features(${target} PRIVATE cxx_std_17)
  # Nothing reads errno or the floating-point flags. Keeping them would stop loops being vectorised.
  target_compile_options(${target} PRIVATE -fno-trapping-math -fno-math-errno -Wall -Wextra -Wno-psabi)
  target_link_libraries(${target} PRIVATE Threads::Threads)
  share_openmp(${target})
  add_isas(${target})

  if(OFFLOAD_SANITIZE)
    target_compile_options(${target} PRIVATE
      -O1 -g1 -fsanitize=${OFFLOAD_SANITIZE} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
    target_link_options(${target} PRIVATE -fsanitize=${OFFLOAD_SANITIZE})
  else()
    target_compile_options(${target} PRIVATE -O3)
  endif()
endfunction()
