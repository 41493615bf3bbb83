# Puts into the module the headers that traced rules are compiled against, so that they always
# match it. Editing one of them runs CMake again.
file(GLOB headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/csrc"
  csrc/core/*.h csrc/formats/*.h csrc/rules/*.h csrc/passes/*.h
  csrc/cpu/*.h csrc/gpu/*.h csrc/gpu/*.cuh
  csrc/vendor/limits.h csrc/vendor/*intrinsics.h csrc/vendor/*.cuh
  csrc/vendor/*/intrinsics.h csrc/vendor/*/*.cuh)

set(entries "")
foreach(header IN LISTS headers)
  file(READ "${PROJECT_SOURCE_DIR}/csrc/${header}" text)
  string(APPEND entries "{\"${header}\", R\"header(${text})header\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "csrc/${header}")
endforeach()

set(embedded "${PROJECT_BINARY_DIR}/embedded")
file(WRITE "${embedded}/headers.new" "${entries}")
file(COPY_FILE "${embedded}/headers.new" "${embedded}/headers.inc" ONLY_IF_DIFFERENT)
target_include_directories(_C PRIVATE "${embedded}")
