// How each built-in rule's options and state are spelled in Python.
#pragma once

#include <string>
#include <vector>

#include "bindings/state.h"

namespace fo {

enum class Range { kFlag, kNonNegative, kBelowOne };

struct OptionSchema {
  int index;  // in Options
  py::handle key;
  Range range;
  const char* label = "";  // for errors, in torch.optim's words
  int item = -1;           // position in a pair, as for betas
  bool if_absent = false;  // a flag's value in a group that leaves it out
};

// A rule of the catalog, with its arrays of state.
struct Form {
  int rule;
  py::handle names, signed_names;  // tuples
  std::vector<BufferKeys> buffers;
};

struct Schema {
  std::vector<OptionSchema> options;
  Form plain;
  // A group that has this option on, or not zero, takes `extended` instead.
  py::handle extending_key = {};
  Form extended = {};

  const Form& widest() const { return extending_key ? extended : plain; }
};

Schema adam_schema();
Schema sgd_schema();
Schema lamb_schema();

}  // namespace fo
