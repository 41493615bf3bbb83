// Tensors are worked on all at once, so memory that one writes must belong to it alone.
#pragma once

#include <deque>
#include <optional>
#include <utility>

#include "engine/worklist.h"

namespace fo {

// The origins of two tensors that share memory which one of them writes. With `with_inputs`, an
// input counts too, unless it is its own output exactly. The host and all GPUs share one space of
// addresses.
std::optional<std::pair<u32, u32>> find_overlap(const std::deque<Worklist>& worklists,
                                                bool with_inputs);

}  // namespace fo
