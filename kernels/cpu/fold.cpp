// The gradient of `pad`. Each parallel task owns a range of input rows. It sums the gradients of
// all output elements that were copied from those rows. Therefore no two threads write to the same
// element.
#include "cpu/segments.h"

namespace stn {
namespace {

// A segment maps consecutive outputs to inputs: output `out + i` reads input `in + i * step`.
// Returns the part of segment s whose inputs lie in [begin, end). If there is no such part, the
// result's length is 0 or negative.
Segment clip(Segment s, i64 begin, i64 end) {
  if (s.step == 0) return {s.out, s.in, 0, s.in >= begin && s.in < end ? s.length : 0};
  const i64 skip = larger<i64>(s.step > 0 ? begin - s.in : s.in - (end - 1), 0);
  const i64 stop = smaller(s.step > 0 ? end - s.in : s.in - begin + 1, s.length);
  return {s.out + skip, s.in + skip * s.step, s.step, stop - skip};
}

template <class R, class T>
struct Rectangle {
  R* to;
  const T* from;
  i64 rows, to_stride, from_stride;

  template <bool Add>
  void forward(i64 total) const {
    const Rectangle r = *this;
    for (i64 row = 0; row < r.rows; ++row) {
      R* sum = r.to + row * r.to_stride;
      const T* grad = r.from + row * r.from_stride;
      for_each_vector<kLanes<R>>(total, [&](i64 i, i64 count) STN_LAMBDA {
        const Vec<R> g = load<R>(grad + i, count);
        store(sum + i, Add ? load<R>(sum + i, count) + g : g, count);
      });
    }
  }

  // A cell is a group of `cell` consecutive elements. For each row, this function reads `length`
  // consecutive cells of `from`. It adds cell i to the cell that starts at element `i * step` of
  // the corresponding row of `to`.
  void add(i64 length, i64 cell, i64 step) const {
    if (step == cell && length * cell > 4) return forward<true>(length * cell);
    const Rectangle r = *this;
    for (i64 i = 0; i < length; ++i) {
      R* sum = r.to + i * step;
      const T* grad = r.from + i * cell;
      if (cell > 1) {
        Rectangle{sum, grad, r.rows, r.to_stride, r.from_stride}.template forward<true>(cell);
      } else {
        for (i64 row = 0; row < r.rows; ++row)
          sum[row * r.to_stride] += read<R>(grad + row * r.from_stride);
      }
    }
  }
};

template <class T>
void fold_planes(const RemapParams& p, const T* grad, T* input_grad) {
  using R = Compute<T>;
  const Planes planes(p, &MapAxis::in);
  const MapAxis x = planes.x, y = planes.y;
  const int padding = int(p.padding), rank = planes.outer_rank;
  const i64 cell = planes.cell, in_length = x.in * cell, out_length = x.out * cell;
  const i64 band = smaller(planes.band, y.in), bands = ceil_div(y.in, band);

  std::vector<Segment> x_segments, y_segments;
  list_segments(x, padding, 0, x.out, x_segments);
  list_segments(y, padding, 0, y.out, y_segments);
  // A segment is a range of output indices along one axis that read evenly spaced inputs. Each pair
  // of an x segment and a y segment forms a rectangle of the output. The gradient of each rectangle
  // is added to the input's gradient. `starts_whole` is true if the first rectangle is a copy of
  // the whole input, as is usual. That rectangle's gradient can then overwrite the input's
  // gradient, which does not have to be zeroed first.
  const bool starts_whole = x_segments[0].step == 1 && x_segments[0].length == x.in &&
                            y_segments[0].step == 1 && y_segments[0].length == y.in;

  const int threads = threads_for(double(planes.count) * y.out * (8 + 0.3 * out_length));
  parallel_for(planes.count * bands, threads, [&](i64 begin, i64 end) {
    Scratch<R> scratch(kIsHalf<T> ? band * in_length : 0);
    Readers<i64> readers[kMaxRank];
    i64 pick[kMaxRank] = {};
    for (i64 task = begin; task < end; ++task) {
      const i64 plane = task / bands, top = task % bands * band, bottom = smaller(top + band, y.in);
      bool more = true;
      planes.locate(plane, [&](int a, i64 index) STN_LAMBDA {
        readers[a] = readers_of(planes.outer[a], padding, index);
        more &= readers[a].size() > 0;
      });

      T* result = input_grad + (plane * y.in + top) * in_length;
      R* sum = kIsHalf<T> ? scratch.data() : reinterpret_cast<R*>(result);
      bool overwrite = more && starts_whole;
      if (!overwrite) memset(sum, 0, (bottom - top) * in_length * sizeof(R));
      while (more) {
        // Padding may have copied this input plane to several output planes. Each iteration adds
        // the gradient of one of them.
        i64 source = 0;
        for (int a = rank - 1; a >= 0; --a)
          source = source * planes.outer[a].out + readers[a][pick[a]];
        for (const Segment& whole : y_segments) {
          const Segment rows = clip(whole, top, bottom);
          if (rows.length <= 0) continue;
          for (const Segment& s : x_segments) {
            const Rectangle<R, T> rectangle{
                sum + (rows.in - top) * in_length + s.in * cell,
                grad + (source * y.out + rows.out) * out_length + s.out * cell, rows.length,
                rows.step * in_length, out_length};
            if (overwrite)
              rectangle.template forward<false>(in_length);
            else
              rectangle.add(s.length, cell, s.step * cell);
            overwrite = false;
          }
        }
        int a = 0;
        for (; a < rank && ++pick[a] == readers[a].size(); ++a) pick[a] = 0;
        more = a < rank;
      }
      if (kIsHalf<T>) convert_all<R>(result, sum, (bottom - top) * in_length);
    }
  });
}

}  // namespace

void fold(const RemapParams& p, In grad, Out input_grad) {
  with_float(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    fold_planes(p, static_cast<const T*>(grad), static_cast<T*>(input_grad));
  });
}

}  // namespace stn
