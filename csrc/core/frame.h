// A tensor seen as a stack of matrices, which engine/frames.h finds in it. A vector is one row.
#pragma once

#include "core/portable.h"

namespace fo {

// What a value of a rule has one number for. All but the last are called side spaces.
enum class Space : u8 { kTensor, kMatrices, kRows, kColumns, kElements };
inline constexpr int kSideSpaces = 4;

// Divides numbers below 2^50 exactly, in a few instructions where integer division takes dozens.
struct Divisor {
  i64 value;
  double inverse;

  static FO_INLINE Divisor of(i64 value) {
    return value > 1 ? Divisor{value, 1 / static_cast<double>(value)} : Divisor{1, 1};
  }

  // Leaves the quotient in `number`, and returns the remainder.
  FO_INLINE i64 take_from(i64& number) const {
    const i64 whole = number;
    number = static_cast<i64>((static_cast<double>(whole) + 0.5) * inverse);
    return whole - number * value;
  }
};

// Matrices are numbered in the order of their first elements in memory.
struct Site {
  i64 matrix, row, column;
};

// Whole matrices, or some whole rows or whole columns of one, or a stretch of a single row.
struct Box {
  Site first;
  i64 matrices, rows, columns;
};

struct alignas(16) Frame {
  i64 matrices, rows, columns;  // of this rank's part
  double whole_lengths[3];      // the same three of the whole tensor

  // The lengths that make up memory, from the fastest: other dimensions, one axis of the matrices,
  // other dimensions, and the second axis. What remains is other dimensions again.
  Divisor minor, inner, middle, outer;
  i64 row_stride, column_stride;
  bool is_transposed;  // whether the inner axis runs down a column
  bool is_row_major;
  u32 tensor_index, tensors;  // the second is Sides::tensors

  // The elements that the arrays hold, and a box that has them all. Only a piece lacks any.
  i64 begin, end;
  Box box;

  // For each side space, the first of this tensor's Sides::sums, and the first byte of Sides::kept.
  i64 sums_at[kSideSpaces], kept_at[kSideSpaces];

  // The items of a side space.
  FO_INLINE i64 count(Space space) const {
    if (space == Space::kTensor) return 1;
    return matrices * (space == Space::kRows ? rows : space == Space::kColumns ? columns : 1);
  }

  // How far apart a side space's arrays are. Those of rows and columns start on 16 bytes.
  FO_INLINE i64 pitch(Space space) const {
    return space == Space::kTensor ? tensors : (count(space) + 3) & ~i64{3};
  }

  FO_INLINE i64 first_sum(Space space, int index) const {
    return sums_at[static_cast<int>(space)] + index * pitch(space);
  }

  FO_INLINE Site site_of(i64 element) const {
    if (is_row_major) {
      const i64 column = inner.take_from(element);
      const i64 row = matrices == 1 ? element : outer.take_from(element);
      return {matrices == 1 ? 0 : element, row, column};
    }
    const i64 least = minor.take_from(element), first = inner.take_from(element);
    const i64 between = middle.take_from(element), second = outer.take_from(element);
    const i64 matrix = (element * middle.value + between) * minor.value + least;
    return is_transposed ? Site{matrix, first, second} : Site{matrix, second, first};
  }

  // The site of `element`, given that of the element before it.
  FO_INLINE Site next_site(Site site, i64 element) const {
    if (!is_row_major) return site_of(element);
    if (++site.column < columns) return site;
    return ++site.row < rows ? Site{site.matrix, site.row, 0} : Site{site.matrix + 1, 0, 0};
  }

  FO_INLINE i64 element_at(Site site) const {
    const i64 within = site.row * row_stride + site.column * column_stride;
    if (is_row_major) return site.matrix * rows * columns + within;
    const i64 least = minor.take_from(site.matrix), between = middle.take_from(site.matrix);
    const i64 lines = between + site.matrix * outer.value * middle.value;
    return least + lines * inner.value * minor.value + within;
  }

  // What a pass over `space` covers. Side spaces are laid out as one row for each matrix.
  FO_INLINE Box box_of(Space space) const {
    if (space == Space::kElements) return box;
    if (space == Space::kMatrices) return {{}, 1, 1, count(space)};
    return {{}, matrices, 1, space == Space::kRows ? rows : columns};
  }

  // The item of an array of `space` that belongs to a site of a pass over `passed`.
  FO_INLINE i64 index_in(Space space, Space passed, Site site) const {
    if (space == Space::kTensor) return 0;
    if (space == Space::kMatrices) return passed == space ? site.column : site.matrix;
    if (space == Space::kColumns) return site.matrix * columns + site.column;
    return site.matrix * rows + (passed == space ? site.column : site.row);
  }
};

// The workspace of a step's side spaces, for all its tensors.
struct Sides {
  // It starts with the sums over whole tensors: one row for each slot, with `tensors` columns.
  double* sums;
  u8* kept;
  u32 tensors;
  u32 frame_offset;  // of the Frame in each tensor's record
  bool adds_up;      // whether a sum is combined with what its place holds, as a piece's must be
};

}  // namespace fo
