// The gradient of pad.
#include <algorithm>

#include "cpu/segments.h"

namespace stn {
namespace {

template <class R, class T>
STN_INLINE void add_to(R* sum, const T* from, i64 total) {
  for_each_vector<kLanes<R>>(total, [&](i64 i, i64 count) STN_LAMBDA {
    store(sum + i, load<R>(sum + i, count) + load<R>(from + i, count), count);
  });
}

// Each input row gathers the output rows that read it, so nothing is written twice.
template <class T>
void fold_rows(const RemapParams& p, const T* grad, T* input_grad) {
  using R = Compute<T>;
  const Rows rows(p, &MapAxis::in);
  const MapAxis& along = p.axis[rows.axis];
  const int padding = int(p.padding), next = rows.axis + 1;
  const i64 cell = rows.cell, in_length = along.in * cell, out_length = along.out * cell;

  // The segment that is the whole input in order, if there is one, goes first and needs no sum.
  std::vector<Segment> segments;
  for_each_segment(along, padding, 0, along.out, [&](const Segment& s) { segments.push_back(s); });
  const auto whole = std::find_if(segments.begin(), segments.end(), [&](const Segment& s) {
    return s.step == 1 && s.length == along.in;
  });
  const bool starts_whole = whole != segments.end();
  if (starts_whole) std::iter_swap(segments.begin(), whole);

  parallel_for(
      rows.count, threads_for(double(rows.count) * (30 + 0.3 * out_length)),
      [&](i64 begin, i64 end) {
        Scratch<R> scratch(kIsHalf<T> ? in_length : 0);
        i64 index[kMaxRank], pick[kMaxRank] = {};
        Readers<i64> readers[kMaxRank];
        // Along the axis that changes with every row, they are worth keeping.
        std::vector<Readers<i64>> table(
            next < p.rank && end - begin > p.axis[next].in ? p.axis[next].in : 0);
        for (i64 i = 0; i < i64(table.size()); ++i) table[i] = readers_of(p.axis[next], padding, i);

        rows.locate(p, &MapAxis::in, begin, index);
        int changed = int(p.rank) - 1;
        for (i64 row = begin; row < end; ++row, changed = rows.advance(p, &MapAxis::in, index)) {
          for (int a = changed; a >= next; --a) {
            readers[a] = a == next && !table.empty() ? table[index[a]]
                                                     : readers_of(p.axis[a], padding, index[a]);
          }
          bool more = true;
          for (int a = next; a < p.rank; ++a) more &= readers[a].size() > 0;

          T* result = input_grad + row * in_length;
          R* sum = kIsHalf<T> ? scratch.data() : reinterpret_cast<R*>(result);
          bool fresh = more && starts_whole;
          if (!fresh) memset(sum, 0, in_length * sizeof(R));
          while (more) {
            i64 source = 0;
            for (int a = int(p.rank) - 1; a >= next; --a)
              source = source * p.axis[a].out + readers[a][pick[a]];
            for (const Segment s : segments) {
              const T* from = grad + source * out_length + s.out * cell;
              R* to = sum + s.in * cell;
              if (fresh) {
                convert_all<R>(to, from, in_length);
                fresh = false;
              } else if (s.step == 1 && s.length * cell >= kLanes<R>) {
                add_to(to, from, s.length * cell);
              } else if (cell > 1) {
                for (i64 i = 0; i < s.length; ++i)
                  add_to(to + i * s.step * cell, from + i * cell, cell);
              } else {
                for (i64 i = 0; i < s.length; ++i) to[i * s.step] += read<R>(from + i);
              }
            }
            int a = next;
            for (; a < p.rank && ++pick[a] == readers[a].size(); ++a) pick[a] = 0;
            more = a < p.rank;
          }
          if (kIsHalf<T>) convert_all<R>(result, sum, in_length);
        }
      });
}

}  // namespace

// The padding is never kConstant: that gradient is a remap.
void fold(const RemapParams& p, In grad, Out input_grad) {
  with_float(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    fold_rows(p, static_cast<const T*>(grad), static_cast<T*>(input_grad));
  });
}

}  // namespace stn
