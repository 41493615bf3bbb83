// The entry points of a traced rule's shared library. fo::Traced and fo::TracedVariant come first.
#pragma once

#include "cpu/run_tile.h"
#include "passes/update.h"

#define FO_EXPORT extern "C" __attribute__((visibility("default")))

FO_EXPORT void fo_prepare(const fo::StepArgs& args, const fo::Options& options, fo::Formats formats,
                          const fo::Counters& tensor) {
  fo::prepare<fo::Traced>(args, options, formats, tensor);
}

FO_EXPORT void fo_update(const void* args, const fo::cpu::Tile& tile) {
  fo::cpu::run_tile<fo::Update<fo::Traced>, fo::TracedVariant>(args, tile);
}
