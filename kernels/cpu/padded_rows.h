// The fast path for the most common padding: a few pixels on each side of a short row. Each row is
// written in one pass, with vector operations only.
#pragma once

#include "cpu/segments.h"

namespace stn {

// Rows of at least this many bytes are padded by the general code in remap.cpp, and not by
// RowPadder. RowPadder is faster at the two ends of a row. The general code is faster in the
// middle, because it writes to aligned addresses, and this matters more on a long row.
constexpr i64 kLongRowBytes = 512;

// Pads short rows. The first and last vectors of an output row are permutations of the first and
// last vectors of the input row, and the part between them is a plain copy. The element type U has
// 4 or 8 bytes.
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
            out_ > in_ && in_ * i64(sizeof(U)) < kLongRowBytes && larger(before_, after) <= L;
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
    for (i64 row = 0; row < rows; ++row, to += c.out_, from += from_stride) {
      const V head = load_raw<V>(from), tail = load_raw<V>(from + c.in_ - L);
      store_raw(to, c.edge(0, head, tail));
      for (i64 i = L; i < c.out_ - L; i += L) {
        const i64 at = smaller(i, c.in_ + c.before_ - L);
        store_raw(to + at, load_raw<V>(from + at - c.before_));
      }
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
