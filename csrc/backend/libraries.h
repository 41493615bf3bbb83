// Work that is left to a library: cuBLAS and cuRAND on a GPU, and torch on the CPU.
#pragma once

#include <functional>

#include "core/dtype.h"

namespace fo {

// Row-major matrices of one shape, in bfloat16 or float16.
struct Stack {
  void* data;
  DType dtype;
  i64 count, rows, columns;
  i64 stride;  // elements from one matrix to the next
  bool transposed = false;

  Stack transpose() const { return {data, dtype, count, rows, columns, stride, !transposed}; }
  void* matrix(i64 index) const { return static_cast<u16*>(data) + index * stride; }
};

// out = alpha * left * right + beta * addend, matrix by matrix, summed in float32. Only `left` and
// `right` may be transposed. With beta 0, `addend` is not read.
struct Product {
  Stack out, left, right, addend;
  float alpha, beta;
  // The result is symmetric but for rounding, and so are both factors unless one is transposed.
  bool is_symmetric;
};

class Multiplier {
 public:
  virtual ~Multiplier() = default;

  // Compared with bfloat16.
  virtual bool is_as_fast_in_float16() const = 0;

  // The time of `count` symmetric products at once, in general products of the same shape.
  virtual double cost_of_symmetric(i64 count, [[maybe_unused]] i64 side) const { return count; }

  // Comes before any product of that shape, and throws if the library cannot compute one.
  virtual void plan(const Product&) {}
  virtual void multiply(const Product& product) = 0;

  // The squares are in float16.
  virtual void add_to_diagonal(const Stack& squares, float term) = 0;
};

// Writes its next standard normal numbers. `count` is even.
using NormalSource = std::function<void(float* out, i64 count)>;

}  // namespace fo
