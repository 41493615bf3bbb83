# The GPU backend for AMD. GpuBackend.cmake sets the variables that the last two functions read.

# Sets `root` only if that ROCm can build: many machines have its runtime alone.
function(find_rocm root compiler)
  set(folder /opt/rocm)
  if(NOT "$ENV{ROCM_PATH}" STREQUAL "")
    set(folder "$ENV{ROCM_PATH}")
  endif()
  if(NOT "$ENV{HIPCXX}" STREQUAL "")
    set(clang "$ENV{HIPCXX}")
  else()
    find_program(clang clang++ PATHS "${folder}" PATH_SUFFIXES llvm/bin lib/llvm/bin bin
      NO_DEFAULT_PATH NO_CACHE)
  endif()
  if(NOT clang OR NOT EXISTS "${folder}/include/hip/hip_runtime.h")
    set(folder "")
  endif()
  set(${root} "${folder}" PARENT_SCOPE)
  set(${compiler} "${clang}" PARENT_SCOPE)
endfunction()

# The user's choice, else this machine's GPUs, else one of each current kind.
function(choose_hip_architectures result compiler)
  set(wanted "${CMAKE_HIP_ARCHITECTURES}")
  if(NOT wanted)
    set(wanted "$ENV{PYTORCH_ROCM_ARCH}")
  endif()
  if(NOT wanted)
    cmake_path(REPLACE_FILENAME compiler amdgpu-arch OUTPUT_VARIABLE lister)
    execute_process(COMMAND "${lister}" OUTPUT_VARIABLE wanted ERROR_QUIET)
  endif()
  string(TOLOWER "${wanted}" wanted)
  string(REGEX MATCHALL "[^ ,;\n]+" chosen "${wanted}")
  foreach(entry IN LISTS chosen)
    if(NOT entry MATCHES "^gfx[0-9a-f]+(:[a-z]+[-+])*$")
      message(FATAL_ERROR "'${entry}' is no AMD architecture; expected a form like gfx942")
    endif()
  endforeach()
  if(NOT chosen)
    set(chosen gfx90a gfx942 gfx1100)
  endif()
  list(REMOVE_DUPLICATES chosen)
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()

# CMake's own HIP language would give the rest of the module clang's linker and libraries.
# The C++ compiler must link it, to keep the OpenMP runtime that torch has.
function(add_hip_kernels file)
  cmake_path(GET file STEM name)
  set(object "${PROJECT_BINARY_DIR}/hip_${name}.o")
  list(TRANSFORM architectures PREPEND --offload-arch=)
  add_custom_command(OUTPUT "${object}" DEPENDS ${file} DEPFILE "${object}.d"
    COMMAND "${hip_compiler}" -x hip "--rocm-path=${rocm}" ${architectures} -DFO_PORTABLE
      -std=c++17 -O3 -fPIC -fvisibility=hidden -include hip/hip_runtime.h "-I${PROJECT_SOURCE_DIR}/csrc"
      # The CPU's arithmetic exactly: nothing fused unasked, IEEE division and root, denormals flushed.
      -ffp-contract=off -fhip-fp32-correctly-rounded-divide-sqrt -fgpu-flush-denormals-to-zero
      # A few loops that end early are not unrolled, which changes no result.
      -Wno-pass-failed $<$<BOOL:${FUSED_OPTIM_WERROR}>:-Werror>
      -MD -MF "${object}.d" -c "${PROJECT_SOURCE_DIR}/${file}" -o "${object}"
    COMMAND_EXPAND_LISTS VERBATIM)
  target_sources(_C PRIVATE "${object}")
endfunction()

function(add_hip_backend)
  if(NOT rocm)
    message(FATAL_ERROR "Found no ROCm with HIP's headers and clang. Set ROCM_PATH, ${cpu_only_advice}")
  endif()
  # The library's own version, since that is what must match torch's.
  file(REAL_PATH "${rocm}/lib/libamdhip64.so" runtime)
  if(NOT runtime MATCHES "[.]so[.](([0-9]+)[.][0-9]+)" OR CMAKE_MATCH_2 LESS 6)
    message(FATAL_ERROR "${runtime} is not of ROCm 6 or later. Set ROCM_PATH, ${cpu_only_advice}")
  endif()
  set(version ${CMAKE_MATCH_1})
  set(hiprtc libhiprtc.so.${CMAKE_MATCH_2})
  choose_hip_architectures(architectures "${hip_compiler}")
  message(STATUS "Building with HIP ${version} for ${architectures}")

  add_library(${backend} OBJECT ${sources} csrc/vendor/amd/launching.cpp)
  target_include_directories(${backend} SYSTEM PRIVATE "${rocm}/include")
  target_compile_definitions(${backend} PRIVATE __HIP_PLATFORM_AMD__ FO_HIPRTC_LIBRARY="${hiprtc}")
  foreach(file IN LISTS kernels)
    add_hip_kernels(${file})
  endforeach()
  target_link_libraries(_C PRIVATE "${rocm}/lib/libamdhip64.so")
  set_target_properties(_C PROPERTIES INSTALL_RPATH "${rocm}/lib" BUILD_WITH_INSTALL_RPATH ON)
  set(version ${version} PARENT_SCOPE)
  set(architectures "${architectures}" PARENT_SCOPE)
endfunction()
