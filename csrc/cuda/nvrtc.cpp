// Compiling device code at run time, which needs no GPU.
#include "cuda/backend.h"
#include "cuda/library.h"

namespace fo::cuda {
namespace {

void check(int status, const std::string& log = "") {
  if (status == 0) return;
  throw std::runtime_error(std::string("NVRTC failed: ") +
                           opened<NvrtcApi>().nvrtcGetErrorString(status) + "\n" + log);
}

std::string read(void* program, int (*get_size)(void*, std::size_t*), int (*get)(void*, char*)) {
  std::size_t size = 0;
  check(get_size(program, &size));
  std::string bytes(size, '\0');
  if (size > 0) check(get(program, bytes.data()));
  return bytes;
}

}  // namespace

std::pair<int, int> nvrtc_version() {
  std::pair<int, int> version;
  check(opened<NvrtcApi>().nvrtcVersion(&version.first, &version.second));
  return version;
}

std::vector<int> nvrtc_architectures() {
  int count = 0;
  check(opened<NvrtcApi>().nvrtcGetNumSupportedArchs(&count));
  std::vector<int> architectures(count);
  check(opened<NvrtcApi>().nvrtcGetSupportedArchs(architectures.data()));
  return architectures;
}

std::string compile(const std::string& source, const std::map<std::string, std::string>& headers,
                    const std::vector<std::string>& options) {
  const NvrtcApi& api = opened<NvrtcApi>();
  std::vector<const char*> names, texts, arguments;
  for (const auto& [name, text] : headers) {
    names.push_back(name.c_str());
    texts.push_back(text.c_str());
  }
  for (const std::string& option : options) arguments.push_back(option.c_str());

  void* program;
  check(api.nvrtcCreateProgram(&program, source.c_str(), "rule.cu", static_cast<int>(names.size()),
                               texts.data(), names.data()));
  const std::shared_ptr<void> owner(program, [&](void* p) { api.nvrtcDestroyProgram(&p); });
  const int status =
      api.nvrtcCompileProgram(program, static_cast<int>(arguments.size()), arguments.data());
  check(status, read(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).c_str());
  const std::string cubin = read(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN);
  return cubin.empty() ? read(program, api.nvrtcGetPTXSize, api.nvrtcGetPTX) : cubin;
}

}  // namespace fo::cuda
