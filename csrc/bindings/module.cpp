// fused_optim._C: connecting it to torch, and facts about the build.
#include <pybind11/stl.h>

#include "backend/chunks.h"
#include "backend/launches.h"
#include "bindings/definitions.h"
#include "cpu/dispatch.h"
#include "gpu/backend.h"
#include "torch/libraries.h"
#include "torch/tensor_impl_probe.h"
#include "torch/tensor_impl_reader.h"
#include "torch/versions.h"
#include "vendor/platform.h"
#include "vendor/shared_library.h"

namespace fo {
namespace {

void define_facts(py::module_& module) {
  module.attr("GPU_PLATFORM") = vendor::kPlatform.name;
  module.attr("GPU_VERSION") = vendor::kPlatform.version;
  module.attr("GPU_ARCHITECTURES") = vendor::kPlatform.architectures;
  module.attr("GPU_IS_PORTABLE") = vendor::kPlatform.is_portable;
  module.attr("READS_TENSOR_FIELDS") = is_field_reader_in_use();
  module.def("active_isa", [] { return cpu::active_isa().name; });
  module.def("built_isas", [] {
    py::dict supported;
    for (const cpu::Isa& isa : cpu::built_isas()) supported[py::str(isa.name)] = isa.supported;
    return supported;
  });
}

// For tests, which check these without a GPU.
void define_cutting(py::module_& module) {
  module.attr("GRANULE") = kGranule;
  module.def("plan_chunks", [](const std::vector<std::pair<i64, i64>>& tensors, i64 chunk_bytes) {
    std::vector<TransferSize> sizes;
    for (const auto& [size, granule_bytes] : tensors) sizes.push_back({size, granule_bytes});
    py::list chunks;
    for (const Chunk& chunk : plan_chunks(sizes, chunk_bytes)) {
      py::list pieces;
      for (const Piece& p : chunk)
        pieces.append(py::make_tuple(p.tensor, p.begin, p.size, p.offset));
      chunks.append(pieces);
    }
    return chunks;
  });
  module.def("plan_launches",
             [](const std::vector<i64>& sizes, i64 tile, std::size_t max_tensors, i64 max_tiles) {
               std::vector<Operands> tensors;
               for (const i64 size : sizes) tensors.push_back({size});
               py::list launches;
               for (const Launch& launch : plan_launches(tensors, {tile, max_tensors, max_tiles})) {
                 launches.append(py::make_tuple(launch.first, launch.count, launch.tiles));
               }
               return launches;
             });
}

}  // namespace
}  // namespace fo

PYBIND11_MODULE(_C, module) {
  fo::connect_to_torch();
  fo::probe_torch();
  fo::check_field_reader();
  fo::probe_versions();
  fo::gpu::set_allocator(fo::allocate_on_gpu);
  fo::vendor::g_locate = fo::locate_library;
  module.def("connect", fo::connect_to_python);
  module.def("increment_versions", fo::increment_versions);
  fo::define_schemas(module);
  fo::define_jit(module);
  fo::define_calls(module);
  fo::define_facts(module);
  fo::define_cutting(module);
}
