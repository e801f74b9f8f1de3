// The fast path for the most common padding: a few pixels on each side of a row. Each row is
// written in one pass, with vector operations only, so the output is written in memory order.
#pragma once

#include <cstdint>

#include "cpu/segments.h"

namespace stn {

// Rows of at least this many bytes are written with aligned stores. That takes one more store per
// row, but no store crosses the boundary of a cache line.
constexpr i64 kLongRowBytes = 512;

// Returns the number of elements by which `address` lies past a multiple of L elements.
template <int L, class U>
STN_INLINE i64 misalignment(const U* address) {
  return i64(reinterpret_cast<std::uintptr_t>(address) / sizeof(U) % L);
}

// Pads rows. The first and last vectors of an output row are permutations of the first and last
// vectors of the input row, and the part between them is a plain copy. The element type U has 4 or
// 8 bytes.
template <class U>
class RowPadder {
 public:
  RowPadder(const RemapParams& p, const Planes& planes)
      : in_(planes.x.in * planes.cell),
        out_(planes.x.out * planes.cell),
        before_(planes.x.before * planes.cell),
        constant_(splat<V>(bit_cast<U>(Index<U>(p.value[0])))) {
    const i64 after = out_ - in_ - before_;
    fits_ = planes.x.stride == planes.cell && in_ >= L && smaller(before_, after) >= 0 &&
            out_ > in_ && larger(before_, after) <= L;
    for (int i = 0; fits_ && i < 2 * L; ++i) {
      const i64 to = i < L ? i : out_ - 2 * L + i;
      const i64 pixel = input_of(planes.x, int(p.padding), to / planes.cell);
      const i64 from = pixel * planes.cell + to % planes.cell;
      fits_ = from < L || from >= in_ - L;
      lane_[i / L][i % L] = pixel < 0 ? -1 : from < L ? from : from - in_ + 2 * L;
    }
  }

  bool fits() const { return fits_; }

  void pad(U* to, const U* from, i64 rows, i64 from_stride) const {
    const RowPadder c = *this;
    const i64 last = c.in_ + c.before_ - L;  // the last start of a plain copy
    const bool aligns = c.in_ * i64(sizeof(U)) >= kLongRowBytes;
    for (i64 row = 0; row < rows; ++row, to += c.out_, from += from_stride) {
      const V head = load_raw<V>(from), tail = load_raw<V>(from + c.in_ - L);
      store_raw(to, c.edge(0, head, tail));
      const auto move = [&](i64 at)
                            STN_LAMBDA { store_raw(to + at, load_raw<V>(from + at - c.before_)); };
      i64 i = L;
      if (aligns) {
        move(i);
        i += L - misalignment<L>(to);
      }
      for (; i < last; i += L) move(i);
      if (i < c.out_ - L) move(last);
      store_raw(to + c.out_ - L, c.edge(1, head, tail));
    }
  }

 private:
  using V = Vec<U>;
  static constexpr int L = kWidth<V>;

  STN_INLINE V edge(int side, V head, V tail) const {
    return lane_[side] < 0 ? constant_ : permute(head, tail, lane_[side]);
  }

  i64 in_, out_, before_;
  V constant_;
  IndexVec<U> lane_[2];
  bool fits_;
};

}  // namespace stn
