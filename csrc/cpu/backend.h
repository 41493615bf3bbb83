#pragma once

#include <memory>
#include <string>

#include "backend/backend.h"

namespace fo::cpu {

std::unique_ptr<Backend> make_backend(int threads);

// A shared library built from cpu/traced.h. It stays loaded.
Compiled load(const std::string& path, int passes);

}  // namespace fo::cpu
