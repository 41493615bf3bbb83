# The GPU backend for NVIDIA. GpuBackend.cmake sets the variables that the macro reads.
include("${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake")

function(find_nvcc result)
  if(CMAKE_CUDA_COMPILER)
    set(found "${CMAKE_CUDA_COMPILER}")
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    set(found "$ENV{CUDACXX}")
  else()
    find_program(found nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin
      PATHS /usr/local/cuda NO_CMAKE_SYSTEM_PATH NO_CACHE)
  endif()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# A macro, because a language cannot be enabled inside a function.
macro(add_cuda_backend)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE nvcc_banner ERROR_QUIET)
  if(NOT nvcc_banner MATCHES "release ([0-9]+[.][0-9]+)")
    message(FATAL_ERROR "Found no working nvcc. Put one on PATH, ${cpu_only_advice}")
  endif()
  set(version ${CMAKE_MATCH_1})
  if(version VERSION_LESS 12.1)
    message(FATAL_ERROR "${nvcc} is CUDA ${version}. Use 12.1 or later, ${cpu_only_advice}")
  endif()
  choose_architectures(CMAKE_CUDA_ARCHITECTURES "${nvcc}")
  set(architectures "${CMAKE_CUDA_ARCHITECTURES}")
  message(STATUS "Building with CUDA ${version} for ${architectures}")

  set(CMAKE_CUDA_COMPILER "${nvcc}")
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  set_target_properties(_C PROPERTIES CUDA_ARCHITECTURES "${architectures}")

  add_library(${backend} OBJECT ${kernels} ${sources} csrc/vendor/nvidia/launching.cpp)
  target_include_directories(${backend} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # The CPU's arithmetic exactly: nothing fused unasked, IEEE division and root, denormals flushed.
  set(flags -fmad=false -prec-div=true -prec-sqrt=true -ftz=true
    --threads=0 -Xfatbin=-compress-all)
  target_compile_options(${backend} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")

  if(NOT FUSED_OPTIM_PORTABLE)
    target_sources(${backend} PRIVATE
      csrc/vendor/nvidia/cublas.cpp
      csrc/vendor/nvidia/curand.cpp
      csrc/vendor/nvidia/diagonal.cu
      csrc/vendor/nvidia/hopper/multiplier.cpp
    )
    # Its instructions exist on Hopper alone. It is small, so every build has it, whatever its list.
    add_library(kernels_hopper OBJECT csrc/vendor/nvidia/hopper/symmetric.cu)
    set_target_properties(kernels_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
    target_compile_options(kernels_hopper PRIVATE
      -gencode=arch=compute_90a,code=sm_90a -Xfatbin=-compress-all)
    target_link_libraries(_C PRIVATE kernels_hopper)
  endif()
endmacro()
