# The CPU backend without Python, which would be slow to emulate and hard to cross-compile.
cmake_minimum_required(VERSION 3.24...3.31)
project(checksum LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(OpenMP REQUIRED COMPONENTS CXX)
cmake_path(SET root NORMALIZE "${PROJECT_SOURCE_DIR}/../..")
include_directories("${root}/csrc")
add_compile_options(-ffp-contract=off -fno-math-errno)

file(GLOB sources CONFIGURE_DEPENDS "${root}/csrc/backend/*.cpp" "${root}/csrc/engine/*.cpp")
add_executable(checksum checksum.cpp ${sources}
  "${root}/csrc/cpu/backend.cpp" "${root}/csrc/cpu/dispatch.cpp")
target_link_libraries(checksum PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
include("${root}/cmake/CpuKernels.cmake")
add_all_cpu_kernels(checksum)
