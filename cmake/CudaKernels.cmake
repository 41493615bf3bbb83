# Adds the CUDA backend if there is an nvcc, and otherwise the file that stands in for it.
if(CMAKE_CUDA_COMPILER)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  set(nvcc "$ENV{CUDACXX}")
else()
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin
    PATHS /usr/local/cuda NO_CMAKE_SYSTEM_PATH NO_CACHE)
endif()

if(NOT FUSED_OPTIM_CUDA OR (NOT nvcc AND FUSED_OPTIM_CUDA STREQUAL "AUTO"))
  message(STATUS "Building for the CPU only")
  target_sources(_C PRIVATE csrc/cuda/no_cuda.cpp)
  target_compile_definitions(_C PRIVATE FO_CUDA_VERSION="" FO_CUDA_ARCHITECTURES="")
  return()
endif()

set(cpu_only_advice "or build for the CPU only with: pip install . -C cmake.define.FUSED_OPTIM_CUDA=OFF")
execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE nvcc_banner ERROR_QUIET)
if(NOT nvcc_banner MATCHES "release ([0-9]+\\.[0-9]+)")
  message(FATAL_ERROR "Found no working nvcc. Put one on PATH, ${cpu_only_advice}")
endif()
set(cuda_version ${CMAKE_MATCH_1})
if(cuda_version VERSION_LESS 12.1)
  message(FATAL_ERROR "${nvcc} is CUDA ${cuda_version}. Use 12.1 or later, ${cpu_only_advice}")
endif()

include("${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake")
choose_architectures(CMAKE_CUDA_ARCHITECTURES "${nvcc}")
message(STATUS "Building with CUDA ${cuda_version} for ${CMAKE_CUDA_ARCHITECTURES}")

set(CMAKE_CUDA_COMPILER "${nvcc}")
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
set_target_properties(_C PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")

add_library(kernels_cuda OBJECT csrc/cuda/kernels.cu csrc/cuda/diagonal.cu)
# The CPU's arithmetic exactly: nothing fused unasked, IEEE division and root, denormals flushed.
target_compile_options(kernels_cuda PRIVATE
  -fmad=false -prec-div=true -prec-sqrt=true -ftz=true -lineinfo --threads=0 -Xfatbin=-compress-all)

# Its instructions exist on Hopper alone. It is small, so every build has it, whatever its list.
add_library(kernels_hopper OBJECT csrc/cuda/hopper/symmetric.cu)
set_target_properties(kernels_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(kernels_hopper PRIVATE
  -gencode=arch=compute_90a,code=sm_90a -lineinfo -Xfatbin=-compress-all)

string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
target_sources(_C PRIVATE
  csrc/cuda/backend.cpp
  csrc/cuda/context.cpp
  csrc/cuda/cublas.cpp
  csrc/cuda/curand.cpp
  csrc/cuda/hopper/multiplier.cpp
  csrc/cuda/library.cpp
  csrc/cuda/transfer_queue.cpp
  csrc/cuda/modules.cpp
  csrc/cuda/nvrtc.cpp
)
target_compile_definitions(_C PRIVATE
  FO_CUDA_VERSION="${cuda_version}" FO_CUDA_ARCHITECTURES="${architectures}")
target_include_directories(_C SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(_C PRIVATE kernels_cuda kernels_hopper)
