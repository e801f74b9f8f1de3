// pad and flip.
#include "cpu/segments.h"

namespace stn {
namespace {

// Long rows are cut into pieces of about this many elements, so that threads can share them.
constexpr i64 kPiece = 1 << 15;

// Bytes move in vectors of words of type U.
template <class U>
using Words = Vec<U, kVectorBytes ? kVectorBytes / sizeof(U) : 1>;

template <class U>
STN_INLINE void copy_forward(U* to, const U* from, i64 total) {
  for_each_vector<kWidth<Words<U>>>(total, [&](i64 i, i64 count) STN_LAMBDA {
    store_raw(to + i, load_raw<Words<U>>(from + i, count), count);
  });
}

// to[i] = last[-i]
template <class U>
STN_INLINE void copy_reversed(U* to, const U* last, i64 total) {
  constexpr int L = kWidth<Words<U>>;
  if (total < L) {
    for (i64 i = 0; i < total; ++i) to[i] = last[-i];
    return;
  }
  const auto move = [&](i64 i) STN_LAMBDA {
    const auto x = load_raw<Words<U>>(last - i - (L - 1));
    store_raw(to + i, shuffle<Reverse>(x, x));
  };
  for (i64 i = 0; i + L < total; i += L) move(i);
  move(total - L);
}

// An element is `words` of U.
template <class U, int words>
void remap_words(const RemapParams& p, const U* input, U* output) {
  using V = Words<U>;
  constexpr int L = kWidth<V>;
  const Rows rows(p, &MapAxis::out);
  const MapAxis& along = p.axis[rows.axis];
  const int padding = int(p.padding);
  const i64 piece = larger<i64>(1, kPiece / rows.cell), pieces = ceil_div(along.out, piece);
  const int threads =
      threads_for(double(rows.count) * (10 + 0.06 * along.out * rows.cell * p.element_bytes));

  parallel_for(pieces * rows.count, threads, [&](i64 begin, i64 end) {
    const i64 cell = rows.cell * words, stride = along.stride * words, length = along.out * cell;
    U constant[2];
    memcpy(constant, p.value, sizeof(U) * words);
    const V constants = make_lanes<V>([&](int i) { return constant[i % words]; });
    const auto fill = [&](U* to, i64 total) STN_LAMBDA {
      if constexpr (L < words) {
        for (i64 i = 0; i < total; ++i) to[i] = constant[i % words];
      } else {
        for_each_vector<L>(
            total, [&](i64 i, i64 count) STN_LAMBDA { store_raw(to + i, constants, count); });
      }
    };

    std::vector<Segment> segments;
    for (i64 task = begin; task < end;) {
      const i64 left = task / rows.count * piece, right = smaller(left + piece, along.out);
      const i64 first = task % rows.count, stop = smaller(rows.count, first + end - task);
      segments.clear();
      for_each_segment(along, padding, left, right,
                       [&](const Segment& s) { segments.push_back(s); });

      // offset[a] and blank[a] gather what the axes from a outwards say about the row's input.
      i64 index[kMaxRank], offset[kMaxRank + 1];
      bool blank[kMaxRank + 1];
      offset[p.rank] = p.offset;
      blank[p.rank] = false;
      rows.locate(p, &MapAxis::out, first, index);
      int changed = int(p.rank) - 1;
      for (i64 row = first; row < stop; ++row, changed = rows.advance(p, &MapAxis::out, index)) {
        for (int a = changed; a > rows.axis; --a) {
          const i64 in = input_of(p.axis[a], padding, index[a]);
          blank[a] = blank[a + 1] || in < 0;
          offset[a] = offset[a + 1] + in * p.axis[a].stride;
        }
        U* out = output + row * length;
        if (blank[rows.axis + 1]) {
          fill(out + left * cell, (right - left) * cell);
          continue;
        }
        for (const Segment s : segments) {
          U* to = out + s.out * cell;
          if (s.in < 0) {
            fill(to, s.length * cell);
            continue;
          }
          const U* from = input + offset[rows.axis + 1] * words + s.in * stride;
          const i64 step = s.step * stride;
          if (step == cell) {
            copy_forward(to, from, s.length * cell);
          } else if (cell > 1) {
            for (i64 i = 0; i < s.length; ++i) copy_forward(to + i * cell, from + i * step, cell);
          } else if (step == -1) {
            copy_reversed(to, from, s.length);
          } else {
            for (i64 i = 0; i < s.length; ++i) to[i] = from[i * step];
          }
        }
      }
      task += stop - first;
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
