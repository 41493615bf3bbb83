// Where the Gram form of the iteration must start afresh to stay stable in float16.
//
// Rounding gives a Gram matrix small negative eigenvalues, and each round multiplies those by a².
// A restart computes the Gram matrix from X again, which clears them. A stretch is the rounds
// between two restarts.
#pragma once

#include "engine/matrices.h"

namespace fo {

// The number of rounds in each stretch. Empty unless the rounds can be shown to keep every singular
// value within float16's range, and to magnify its rounding errors no more than is harmless.
std::vector<int> stable_stretches(const std::vector<Round>& rounds);

}  // namespace fo
