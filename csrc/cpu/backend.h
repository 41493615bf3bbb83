#pragma once

#include <memory>

#include "core/backend.h"

namespace fo::cpu {

std::unique_ptr<Backend> make_backend(int threads);

}  // namespace fo::cpu
