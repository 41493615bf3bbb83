#pragma once

namespace fo {

struct Device {
  int gpu = -1;  // the GPU's ordinal, or -1 for the CPU

  bool is_cpu() const { return gpu < 0; }
  bool operator==(Device other) const { return gpu == other.gpu; }
  bool operator!=(Device other) const { return gpu != other.gpu; }
};

}  // namespace fo
