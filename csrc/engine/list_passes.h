// Passes that run once over all the tensors of a worklist, and need no rule.
#pragma once

#include "engine/worklist.h"
#include "passes/catalog.h"

namespace fo {

// The norm of the inputs, which in a step are the gradients.
void take_norm(Worklist& work, const NormArgs& args, Scope scope);

void scale(Worklist& work, const Scale::Args& args);

void transcode(Worklist& work, const Transcode::Args& args);

}  // namespace fo
