// A borrowed description of a tensor, and the layouts that kernels accept.
#pragma once

#include <cstdint>

#include "core/device.h"
#include "core/dtype.h"

namespace fo {

struct View {
  void* data;
  const std::int64_t* shape;
  const std::int64_t* strides;
  int ndim;
  i64 size;
  DType dtype;
  Device device;
};

// Whether the elements fill one run of memory exactly, in any order of the dimensions.
inline bool is_dense(const View& view) {
  // Each round finds the dimension that continues the run so far. Row-major needs one round.
  i64 run = 1;
  for (i64 before = 0; run < view.size && run != before;) {
    before = run;
    for (int dim = view.ndim - 1; dim >= 0; --dim) {
      if (view.strides[dim] == run) run *= view.shape[dim];
    }
  }
  return run >= view.size;
}

inline bool is_row_major(const View& view) {
  i64 run = 1;
  for (int dim = view.ndim - 1; dim >= 0; run *= view.shape[dim--]) {
    if (view.shape[dim] > 1 && view.strides[dim] != run) return view.size == 0;
  }
  return true;
}

// Row-major, but with dimension 1 moved to the end, as torch lays out filters of 2-D and 3-D
// images.
inline bool is_channels_last(const View& view) {
  if (view.ndim != 4 && view.ndim != 5) return false;
  i64 run = 1;
  for (int at = view.ndim; at > 0; --at) {
    const int dim = at == view.ndim ? 1 : at == 1 ? 0 : at;
    if (view.shape[dim] > 1 && view.strides[dim] != run) return false;
    run *= view.shape[dim];
  }
  return true;
}

// Whether both are on one device and hold each logical index at the same offset.
inline bool is_laid_out_like(const View& view, const View& model) {
  if (view.device != model.device || view.ndim != model.ndim) return false;
  for (int dim = 0; dim < view.ndim; ++dim) {
    if (view.shape[dim] != model.shape[dim]) return false;
    const bool stride_matters = view.shape[dim] > 1 && view.size > 0;
    if (stride_matters && view.strides[dim] != model.strides[dim]) return false;
  }
  return true;
}

}  // namespace fo
