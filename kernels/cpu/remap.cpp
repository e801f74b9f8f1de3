// The kernel for pad and flip, which both copy input elements to new positions.
#include "cpu/padded_rows.h"

namespace stn {
namespace {

// A tensor below this size is probably in the cache already, where prefetching only costs time.
constexpr double kCachedBytes = 4 << 20;

// Copies or fills a 2D block of a tensor. The data is moved as unsigned integers of type U, which
// are called "words" here. The template parameter `words` is the number of words in one tensor
// element.
template <class U, int words>
struct Copier {
  using V = Vec<U>;
  static constexpr int L = kWidth<V>;

  U* to;
  i64 rows, to_stride, from_stride;
  // The prefetch distance. It is the offset, in integers of type U, from the input that this Copier
  // reads to the input that the next Copier will read. Only reversed rows need it, because
  // hardware prefetchers cannot follow their backward reads.
  i64 ahead = 0;

  // Calls move(to, from, i, count) for each vector of N lanes in the first `total` values (of type
  // U) of every row. The last vector of a row may overlap the previous one, because that is faster
  // than moving a partial vector. `Prefetches` is for a `move` that reads each row backward from
  // `from`.
  //
  // The output is always written in memory order. Reading in memory order and writing backward is
  // up to a third slower for tensors that fit in the cache.
  template <int N = L, bool Prefetches = false, class F>
  STN_INLINE void cover(const U* from, i64 total, F move) const {
    const Copier c = *this;
    if (total < N) {
      for (i64 row = 0; row < c.rows; ++row)
        move(c.to + row * c.to_stride, from + row * c.from_stride, i64(0), total);
      return;
    }
    constexpr i64 kLine = 64 / sizeof(U);
    const bool aligns = words == 1 && total * i64(sizeof(U)) >= kLongRowBytes;
    for (i64 row = 0; row < c.rows; ++row) {
      U* out = c.to + row * c.to_stride;
      const U* in = from + row * c.from_stride;
      i64 i = 0;
      if (aligns) {
        // Move one vector, and continue from an aligned address, so that no later store crosses a
        // cache line boundary.
        move(out, in, i64(0), i64(N));
        i = N - misalignment<N>(out);
      }
      for (; i + kLine <= total; i += kLine) {
        if (Prefetches) __builtin_prefetch(in + (c.ahead - total) + i, 0, 2);
        STN_UNROLL
        for (i64 k = 0; k < kLine; k += N) move(out, in, i + k, i64(N));
      }
      if (i == total) continue;
      for (; i + N < total; i += N) move(out, in, i, i64(N));
      move(out, in, total - N, i64(N));
    }
  }

  void fill(const i64* value, i64 total) const {
    U constant[words];
    memcpy(constant, value, sizeof constant);
    const V constants = make_lanes<V>([&](int i) { return constant[i % words]; });
    Copier{to, rows, to_stride, 0}.cover(
        to, total, [&](U* out, const U*, i64 i, i64 count) STN_LAMBDA {
          store_raw(out + i, L < words ? splat<V>(constant[i % words]) : constants, count);
        });
  }

  void forward(const U* from, i64 total) const {
    cover(from, total, [](U* out, const U* in, i64 i, i64 count) STN_LAMBDA {
      store_raw(out + i, load_raw<V>(in + i, count), count);
    });
  }

  // Copies `total` values of each row in reverse order: to[i] = last[-i]. `total` must be at least
  // the number of lanes in a SIMD vector.
  void reversed(const U* last, i64 total) const {
    // Vectors of 64 bytes are slower here, because nearly all would cross a cache line boundary.
    constexpr int N = sizeof(V) == 64 ? L / 2 : L;
    const auto move = [](U* out, const U* in, i64 i, i64) STN_LAMBDA {
      const auto x = load_raw<Vec<U, N>>(in - i);
      store_raw(out + i, shuffle<Reverse>(x, x));
    };
    ahead ? cover<N, true>(last - (N - 1), total, move) : cover<N>(last - (N - 1), total, move);
  }

  // Copies each row with its cells in reverse order. A cell is a group of `cell` values of type U,
  // such as the channels of one pixel. The values within a cell keep their order. A cell must be
  // narrower than a SIMD vector. One permutation reverses as many cells as fit in a vector. Except
  // near the ends of a row, the whole vector is stored, even if the cells don't fill it. The next
  // store overwrites the extra values.
  void reversed_cells(const U* last, i64 length, i64 cell) const {
    const i64 group = sizeof(U) >= 4 ? L / cell : 1, margin = ceil_div<i64>(L, cell) + group;
    const V order = make_lanes<V>(
        [&](int i) { return larger<i64>(group - 1 - i / cell, 0) * cell + i % cell; });
    const Copier c = *this;
    for (i64 row = 0; row < c.rows; ++row) {
      U* out = c.to + row * c.to_stride;
      const U* in = last + row * c.from_stride;
      const auto copy_one = [&](i64 i) STN_LAMBDA {
        store_raw(out + i * cell, load_raw<V>(in - i * cell, cell), cell);
      };
      i64 i = 0;
      for (; i < smaller(margin, length); ++i) copy_one(i);
      for (; i < length - margin; i += group) {
        __builtin_prefetch(in - i * cell + c.ahead);
        V x = load_raw<V>(in - (i + group - 1) * cell);
        if constexpr (sizeof(U) >= 4) x = permute(x, x, IndexVec<U>(order));
        store_raw(out + i * cell, x);
      }
      for (; i < length; ++i) copy_one(i);
    }
  }

  // Copies `length` cells in each row. A cell is a group of `cell` adjacent values of type U. In
  // the input, each cell starts `step` values after the previous one. If there are more rows than
  // cells per row, the inner loop runs over the rows.
  void cells(const U* from, i64 length, i64 cell, i64 step) const {
    const bool tall = rows > length;
    for (i64 k = 0; k < (tall ? length : rows); ++k) {
      const Copier line = tall ? Copier{to + k * cell, rows, to_stride, from_stride}
                               : Copier{to + k * to_stride, length, cell, step, ahead};
      const U* in = from + k * (tall ? step : from_stride);
      if (cell > 1) {
        Copier(line).forward(in, cell);
      } else {
        for (i64 i = 0; i < line.rows; ++i) line.to[i * line.to_stride] = in[i * line.from_stride];
      }
    }
  }

  void copy(const U* from, i64 length, i64 cell, i64 step) const {
    if (step == cell && length * cell > 2)
      forward(from, length * cell);
    else if (cell == 1 && step == -1 && length >= L)
      reversed(from, length);
    else if (cell < L && step == -cell && length >= L)
      reversed_cells(from, length, cell);
    else
      cells(from, length, cell, step);
  }
};

template <class U, int words>
void remap_words(const RemapParams& p, const U* input, U* output) {
  const Planes planes(p, &MapAxis::out);
  const MapAxis x = planes.x, y = planes.y;
  const int padding = int(p.padding);
  const i64 cell = planes.cell * words, length = x.out * cell;
  // Long rows are split into pieces, so that several threads can work on one row.
  const i64 piece = larger<i64>(1, 32768 / cell), pieces = ceil_div(x.out, piece);
  const i64 parts = pieces * ceil_div(y.out, planes.band);
  const double total_rows = double(planes.count) * y.out, row_bytes = double(length) * sizeof(U);
  const i64 next_block =
      parts > 1 || planes.outer_rank == 0 ? planes.band * y.stride : planes.outer[0].stride;
  const i64 ahead = total_rows * row_bytes < kCachedBytes ? 0 : words * next_block;
  const int threads = threads_for(total_rows * (4 + 0.05 * row_bytes));
  using Word = std::conditional_t<sizeof(U) == 8, u64, u32>;
  const RowPadder<Word> padder(p, planes);
  const bool whole_rows = sizeof(U) >= 4 && words == 1 && pieces == 1 && padder.fits();

  parallel_for(planes.count * parts, threads, [&](i64 begin, i64 end) {
    std::vector<Segment> x_segments, y_segments;
    i64 plane = begin / parts, part = begin % parts;
    for (i64 task = begin; task < end; ++task) {
      if (task == begin || parts > 1) {
        const i64 left = part % pieces * piece, top = part / pieces * planes.band;
        if (task == begin || pieces > 1)
          list_segments(x, padding, left, smaller(left + piece, x.out), x_segments);
        list_segments(y, padding, top, smaller(top + planes.band, y.out), y_segments);
      }
      i64 offset = p.offset;
      bool blank = false;
      planes.locate(plane, [&](int a, i64 index) STN_LAMBDA {
        const i64 in = input_of(planes.outer[a], padding, index);
        blank |= in < 0;
        offset += in * planes.outer[a].stride;
      });
      for (const Segment& rows : y_segments) {
        if (whole_rows && !blank && rows.in >= 0) {
          padder.pad(reinterpret_cast<Word*>(output) + (plane * y.out + rows.out) * length,
                     reinterpret_cast<const Word*>(input) + offset + rows.in * y.stride,
                     rows.length, rows.step * y.stride);
          continue;
        }
        for (const Segment& s : x_segments) {
          const Copier<U, words> copier{output + (plane * y.out + rows.out) * length + s.out * cell,
                                        rows.length, length, rows.step * y.stride * words, ahead};
          if (blank || rows.in < 0 || s.in < 0) {
            copier.fill(p.value, s.length * cell);
          } else {
            const U* from = input + (offset + rows.in * y.stride + s.in * x.stride) * words;
            copier.copy(from, s.length, cell, s.step * x.stride * words);
          }
        }
      }
      if (++part == parts) part = 0, ++plane;
    }
  });
}

}  // namespace

void remap(const RemapParams& p, In input, Out output) {
  const auto run = [&](auto word, auto words) {
    using U = decltype(word);
    remap_words<U, words>(p, static_cast<const U*>(input), static_cast<U*>(output));
  };
  constexpr std::integral_constant<int, 1> one;
  switch (p.element_bytes) {
    case 1:
      return run(u8{}, one);
    case 2:
      return run(u16{}, one);
    case 4:
      return run(u32{}, one);
    case 8:
      return run(u64{}, one);
    default:
      return run(u64{}, std::integral_constant<int, 2>{});
  }
}

}  // namespace stn
