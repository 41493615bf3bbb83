// Work that is left to a library: cuBLAS and cuRAND on a GPU, and torch on the CPU.
#pragma once

#include <functional>

#include "core/portable.h"

namespace fo {

// Row-major bfloat16 matrices of one shape.
struct Stack {
  void* data;
  i64 count, rows, columns;
  i64 stride;  // elements from one matrix to the next
  bool transposed = false;

  Stack transpose() const { return {data, count, rows, columns, stride, !transposed}; }
};

// out = alpha * left * right + beta * addend, matrix by matrix, summed in float32. Only `left` and
// `right` may be transposed. With beta 0, `addend` is not read.
struct Product {
  Stack out, left, right, addend;
  float alpha, beta;
};

class Multiplier {
 public:
  virtual ~Multiplier() = default;

  // Comes before any product of that shape, and throws if the library cannot compute one.
  virtual void plan(const Product&) {}
  virtual void multiply(const Product& product) = 0;
};

// Writes its next standard normal numbers. `count` is even.
using NormalSource = std::function<void(float* out, i64 count)>;

}  // namespace fo
