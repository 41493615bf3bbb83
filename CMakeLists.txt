cmake_minimum_required(VERSION 3.24...3.31)
project(fused_optim LANGUAGES CXX)

set(FUSED_OPTIM_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (if nvcc is found)")
set(FUSED_OPTIM_HIP AUTO CACHE STRING "Build for AMD GPUs: ON, OFF, or AUTO (if ROCm is found, and no nvcc)")
option(FUSED_OPTIM_PORTABLE "For tests: give a CUDA build the choices that are made for HIP" OFF)
option(FUSED_OPTIM_WERROR "Treat compiler warnings as errors" OFF)
option(FUSED_OPTIM_SANITIZE "Build the host code with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FUSED_OPTIM_WERROR})

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

include_directories(csrc)
# Every device gives the same bits only if no compiler fuses a multiply and an add unasked.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wextra>")
if(FUSED_OPTIM_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1;-fno-omit-frame-pointer>")
  add_link_options(${sanitizers})
endif()

# NO_EXTRAS leaves out link-time optimisation, which could mix code for different instruction sets.
file(GLOB sources CONFIGURE_DEPENDS csrc/*/*.cpp)
list(FILTER sources EXCLUDE REGEX "/csrc/((gpu|vendor)/[^/]*|cpu/kernels.cpp)$")
pybind11_add_module(_C MODULE NO_EXTRAS ${sources})
target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
# GCC would copy and clear each tensor's small records with x86's `rep`, which is slow to start.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-mstringop-strategy=libcall has_stringop_strategy)
if(has_stringop_strategy)
  target_compile_options(_C PRIVATE -mstringop-strategy=libcall)
endif()
# Keeps our static CUDA runtime from standing in for torch's, or torch's for ours.
target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)

include(cmake/Dlpack.cmake)
include(cmake/EmbeddedHeaders.cmake)
# The GPU's kernels take the longest to compile, so they start before the CPU's.
include(cmake/GpuBackend.cmake)
include(cmake/CpuKernels.cmake)
add_all_cpu_kernels(_C)

# pybind11 adds seconds to each file that includes it, so those files are compiled as two units.
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
file(GLOB bindings csrc/bindings/*.cpp)
file(GLOB planner csrc/planner/*.cpp csrc/torch/*.cpp)
set_source_files_properties(${bindings} PROPERTIES UNITY_GROUP bindings)
set_source_files_properties(${planner} PROPERTIES UNITY_GROUP planner)

install(TARGETS _C LIBRARY DESTINATION fused_optim)
