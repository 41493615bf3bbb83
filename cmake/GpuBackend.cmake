# Adds the GPU backend for CUDA or for HIP, or the file that stands in for it.
include("${CMAKE_CURRENT_LIST_DIR}/Cuda.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/Hip.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/GpuPlatform.cmake")

find_nvcc(nvcc)
find_rocm(rocm hip_compiler)
choose_platform(platform "${FUSED_OPTIM_CUDA}" "${FUSED_OPTIM_HIP}" "${nvcc}" "${rocm}")
if(NOT platform)
  message(STATUS "Building for the CPU only")
  target_sources(_C PRIVATE csrc/gpu/no_gpu.cpp csrc/vendor/no_libraries.cpp)
  return()
endif()

# No other file's flags depend on the platform, and each platform's objects have a folder of their
# own. So a build folder can change between platforms and compile only these.
set(backend gpu_${platform})
if(FUSED_OPTIM_PORTABLE)
  string(APPEND backend _portable)
endif()
file(GLOB sources CONFIGURE_DEPENDS csrc/gpu/*.cpp csrc/vendor/*.cpp)
list(FILTER sources EXCLUDE REGEX "/no_[a-z]*\\.cpp$")
set(kernels csrc/gpu/kernels.cu csrc/vendor/probe.cu)
set(cpu_only_advice "or build for the CPU only with: pip install . -C cmake.define.FUSED_OPTIM_CUDA=OFF")

# Each of these makes the object library, and sets `version` and `architectures`.
if(platform STREQUAL "cuda")
  add_cuda_backend()
else()
  add_hip_backend()
endif()

if(FUSED_OPTIM_PORTABLE OR platform STREQUAL "hip")
  target_compile_definitions(${backend} PRIVATE FO_PORTABLE)
  target_sources(${backend} PRIVATE csrc/vendor/no_libraries.cpp)
endif()
string(REPLACE ";" " " architectures "${architectures}")
target_compile_definitions(${backend} PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:FO_GPU_VERSION=\"${version}\";FO_GPU_ARCHITECTURES=\"${architectures}\">")
target_link_libraries(_C PRIVATE ${backend})
