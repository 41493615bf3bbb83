// The entry points of a traced rule's shared library. fo::Traced and fo::TracedVariant come first.
#pragma once

#include "cpu/run_grid.h"

#define FO_EXPORT extern "C" __attribute__((visibility("default")))

FO_EXPORT void fo_prepare(const fo::StepArgs& args, const fo::Options& options, fo::Formats formats,
                          const fo::Counters& tensor) {
  fo::prepare<fo::Traced>(args, options, formats, tensor);
}

#define FO_EXPORT_PASS(name, Body, takes_statistics) \
  FO_EXPORT const fo::cpu::Entry name =              \
      fo::cpu::entry_of<fo::RulePass<Body, takes_statistics>, fo::TracedVariant>();
