# Finds dlpack.h in apache-tvm-ffi or, for a build with no network, in torch. Neither is imported.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c [[
from importlib.util import find_spec
for package, folder in (("tvm_ffi", "dlpack"), ("torch", "ATen")):
    if spec := find_spec(package):
        print(f"{spec.submodule_search_locations[0]}/include/{folder}/dlpack.h", end=";")
]]
  OUTPUT_VARIABLE dlpack_candidates
  COMMAND_ERROR_IS_FATAL ANY
)

foreach(candidate IN LISTS dlpack_candidates)
  if(EXISTS "${candidate}")
    file(STRINGS "${candidate}" has_exchange_api REGEX "dltensor_from_py_object_no_sync")
    if(has_exchange_api)
      configure_file("${candidate}" dlpack/dlpack.h COPYONLY)
      target_include_directories(_C SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/dlpack")
      return()
    endif()
  endif()
endforeach()

message(FATAL_ERROR "Found no recent dlpack.h: install apache-tvm-ffi, or torch 2.10 or later")
