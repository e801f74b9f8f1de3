#include "cpu/separable.h"

#include "common/index_map.h"
#include "cpu/threads.h"

namespace stn {
namespace {

// The preferred size of the ring buffer that holds the latest slices while filtering along z. A
// buffer of this size fills most of one core's L2 cache.
constexpr i64 kRingBytes = 384 << 10;
// The preferred maximum number of rows or slices in a block. A ring buffer keeps a pointer for each
// of them, so this limit makes its memory independent of the image's height and depth.
constexpr i64 kMaxThickness = 1 << 14;

// The part of its input rows that a filter reads: `count` spans of `length` elements, which is a
// multiple of the vector width. The first span starts at `first`, and the spans are `stride` apart.
// The filtered spans are written without gaps.
struct Spans {
  i64 length, first = 0, count = 1, stride = 0;
};

// Applies a symmetric filter across 2 * Radius + 1 rows: out[x] is the sum of taps[|k|] *
// rows[Radius + k][x] for k in [-Radius, Radius].
template <class R, int Radius>
STN_INLINE void filter_rows(const R* const* rows, const R* taps, const Spans spans, R* out) {
  using V = Vec<R>;
  const R* row[2 * Radius + 1];
  V tap[Radius + 1];
  STN_UNROLL
  for (int k = 0; k <= 2 * Radius; ++k) row[k] = rows[k];
  STN_UNROLL
  for (int k = 0; k <= Radius; ++k) tap[k] = splat<V>(taps[k]);
  for (i64 i = 0, first = spans.first; i < spans.count; ++i, first += spans.stride) {
    for (i64 x = first; x < first + spans.length; x += kLanes<R>, out += kLanes<R>) {
      V sum = load_raw<V>(row[Radius] + x) * tap[0];
      STN_UNROLL
      for (int k = 1; k <= Radius; ++k) {
        const V pair = load_raw<V>(row[Radius - k] + x) + load_raw<V>(row[Radius + k] + x);
        sum = mul_add(pair, tap[k], sum);
      }
      store_raw(out, sum);
    }
  }
}

// Applies a symmetric filter of any radius across the rows from center[-radius] to
// center[radius]. Computes `Count` SIMD vectors of the output row, starting at column x. Computing
// several independent sums at once hides the latency of the additions.
template <class R, int Count>
STN_INLINE void filter_vectors(const R* const* center, const R* taps, i64 radius, i64 x, R* out) {
  using V = Vec<R>;
  V sum[Count];
  STN_UNROLL
  for (int i = 0; i < Count; ++i) sum[i] = load_raw<V>(center[0] + x + i * kLanes<R>) * taps[0];
  for (i64 k = 1; k <= radius; ++k) {
    const R *before = center[-k] + x, *after = center[k] + x;
    const V tap = splat<V>(taps[k]);
    STN_UNROLL
    for (int i = 0; i < Count; ++i) {
      const V pair = load_raw<V>(before + i * kLanes<R>) + load_raw<V>(after + i * kLanes<R>);
      sum[i] = mul_add(pair, tap, sum[i]);
    }
  }
  STN_UNROLL
  for (int i = 0; i < Count; ++i) store_raw(out + i * kLanes<R>, sum[i]);
}

template <class R>
STN_INLINE void filter_rows(const R* const* rows, const R* taps, i64 radius, const Spans spans,
                            R* out) {
  constexpr int L = kLanes<R>;
  if (radius == 1) return filter_rows<R, 1>(rows, taps, spans, out);
  if (radius == 2) return filter_rows<R, 2>(rows, taps, spans, out);
  if (radius == 3) return filter_rows<R, 3>(rows, taps, spans, out);
  if (radius == 4) return filter_rows<R, 4>(rows, taps, spans, out);
  for (i64 i = 0; i < spans.count; ++i) {
    i64 x = spans.first + i * spans.stride;
    const i64 end = x + spans.length;
    for (; x + 4 * L <= end; x += 4 * L, out += 4 * L) {
      filter_vectors<R, 4>(rows + radius, taps, radius, x, out);
    }
    for (; x < end; x += L, out += L) filter_vectors<R, 1>(rows + radius, taps, radius, x, out);
  }
}

template <class R>
i64 round_up_to_vectors(i64 count) {
  return ceil_div<i64>(count, kLanes<R>) * kLanes<R>;
}

// Applies the padding rule to index i of an axis, and returns the resulting index inside the image.
// Returns -1 if i is outside the image and the padding is zeros.
i64 inside(i64 size, i64 padding, i64 i) {
  return 0 <= i && i < size ? i : input_of<i64>(MapAxis{size, 0, 0, 0}, int(padding), i);
}

// A ring buffer whose items are the latest 2 * radius + 1 rows or slices along one axis. Mirrored
// or zero padding is never computed: its items point to the item that they mirror, or to zeros.
template <class R>
class Ring {
 public:
  // `thickness` is the largest number of outputs that one call of `cover` may ask for.
  Ring(i64 size, i64 thickness, i64 radius, i64 padding, i64 item_length)
      : size_(size),
        radius_(radius),
        padding_(padding),
        count_(2 * radius + 1),
        item_length_(item_length),
        memory_((count_ + 1) * item_length),
        items_(thickness + 2 * radius) {
    if (padding == kConstant && item_length) memset(slot(count_), 0, item_length * sizeof(R));
  }

  // Prepares for the outputs in [begin, end).
  void cover(i64 begin, i64 end) {
    // Circular padding comes from the far end of the axis, which is not in the buffer.
    const i64 beyond = padding_ == kCircular ? radius_ : 0;
    first_ = larger(begin - radius_, -beyond);
    end_ = smaller(end + radius_, size_ + beyond);
    origin_ = begin - radius_;
    // The loop reads no member, because each of its stores would force the compiler to reload it.
    R *const first_slot = slot(0), *const last_slot = slot(count_ - 1), *next = first_slot;
    const i64 step = item_length_;
    for (R **to = &entry(first_), **stop = to + (end_ - first_); to < stop; ++to) {
      *to = next;
      next = next == last_slot ? first_slot : next + step;
    }
    const auto pad = [&](i64 i) {
      const i64 source = inside(size_, padding_, i);
      entry(i) = source < 0 ? slot(count_) : entry(source);
    };
    for (i64 i = begin - radius_; i < first_; ++i) pad(i);
    for (i64 i = end_; i < end + radius_; ++i) pad(i);
  }

  // Items first(), ..., end() - 1 must be written in this order.
  i64 first() const { return first_; }
  i64 end() const { return end_; }
  R* item(i64 i) const { return entry(i); }
  // Returns the index in the image from which item i is computed.
  i64 source(i64 i) const { return inside(size_, padding_, i); }
  // Returns the items that output i reads, from i - radius to i + radius.
  R* const* window(i64 i) const { return &entry(i - radius_); }

 private:
  R* slot(i64 k) const { return memory_.data() + k * item_length_; }
  R*& entry(i64 i) const { return items_.data()[i - origin_]; }

  const i64 size_, radius_, padding_, count_, item_length_;
  i64 origin_ = 0, first_ = 0, end_ = 0;
  Scratch<R> memory_;
  Scratch<R*> items_;  // the address of each item, from item origin_ on
};

}  // namespace

// Filters blocks of the image with its own ring buffers. Each thread has its own instance.
template <class R>
class Separable<R>::Worker {
 public:
  Worker(const Separable& filter, int channels, i64 strip_height, i64 slab_depth, Callback supply,
         Callback receive)
      : filter_(filter),
        radius_(filter.radius_),
        channels_(channels),
        supply_(supply),
        receive_(receive),
        pitch_(round_up_to_vectors<R>(filter.size_[0])),
        margin_(round_up_to_vectors<R>(larger<i64>(radius_[0], 1))),
        length_(channels * pitch_),
        supplied_(channels * (pitch_ + 2 * margin_)),
        result_(length_),
        rows_(filter.size_[1], strip_height, radius_[1], filter.padding_, length_),
        slices_(filter.size_[2], slab_depth, radius_[2], filter.padding_,
                radius_[2] ? strip_height * length_ : 0),
        shifted_(2 * radius_[0] + 1),
        outside_(2 * radius_[0]) {
    const i64 radius = radius_[0], width = filter.size_[0];
    memset(supplied_.data(), 0, channels * (pitch_ + 2 * margin_) * sizeof(R));
    for (i64 k = 0; k <= 2 * radius; ++k)
      shifted_.data()[k] = supplied_.data() + margin_ + k - radius;
    for (i64 k = 0; k < radius; ++k) {
      outside_.data()[2 * k] = inside(width, filter.padding_, -1 - k);
      outside_.data()[2 * k + 1] = inside(width, filter.padding_, width + k);
    }
  }

  void filter_block(i64 plane, i64 z_begin, i64 z_end, i64 y_begin, i64 y_end) {
    const i64 ry = radius_[1], rz = radius_[2];
    rows_.cover(y_begin, y_end);
    slices_.cover(z_begin, z_end);
    for (i64 z = slices_.first(); z < z_end + rz; ++z) {
      i64 next = rows_.first();
      for (i64 y = y_begin; y < y_end; ++y) {
        const i64 offset = (y - y_begin) * length_;
        if (z < slices_.end()) {
          for (; next < smaller(y + ry + 1, rows_.end()); ++next) {
            along_x(plane, slices_.source(z), rows_.source(next), rows_.item(next));
          }
          R* const row = rz ? slices_.item(z) + offset : result_.data();
          filter_rows<R>(rows_.window(y), taps(1), ry, {length_}, row);
        }
        if (z < z_begin + rz) continue;
        if (rz) {
          filter_rows<R>(slices_.window(z - rz), taps(2), rz, {length_, offset}, result_.data());
        }
        receive_(rows_at(plane, z - rz, y, result_.data(), pitch_));
      }
    }
  }

 private:
  const R* taps(int axis) const { return filter_.taps_[axis].data(); }

  Rows<R> rows_at(i64 plane, i64 z, i64 y, R* data, i64 pitch) const {
    return {plane, z, y, (z * filter_.size_[1] + y) * filter_.size_[0], data, pitch};
  }

  void along_x(i64 plane, i64 z, i64 y, R* out) {
    const i64 radius = radius_[0], width = filter_.size_[0], *outside = outside_.data();
    const Rows<R> rows = rows_at(plane, z, y, supplied_.data() + margin_, pitch_ + 2 * margin_);
    supply_(rows);
    for (int c = 0; c < channels_; ++c) {
      R* const row = rows.data + c * rows.pitch;
      if (filter_.padding_ == kConstant) {
        store_raw(row + width, Vec<R>{});  // The rest of the margins stays zero.
        continue;
      }
      for (i64 k = 0; k < radius; ++k) {
        row[-1 - k] = row[outside[2 * k]];
        row[width + k] = row[outside[2 * k + 1]];
      }
    }
    filter_rows<R>(shifted_.data(), taps(0), radius, {pitch_, 0, channels_, rows.pitch}, out);
  }

  const Separable& filter_;
  const i64 (&radius_)[3];
  const int channels_;
  const Callback supply_, receive_;
  const i64 pitch_, margin_, length_;
  Scratch<R> supplied_, result_;
  Ring<R> rows_, slices_;
  Scratch<const R*> shifted_;  // the supplied row, shifted by each distance from -radius to radius
  // For each padding element of a row, the image column that it copies. Even entries are for the
  // left end of the row, and odd entries are for the right end.
  Scratch<i64> outside_;
};

template <class R>
void Separable<R>::sweep(i64 planes, int channels, Callback supply, Callback receive) const {
  const i64 width = size_[0], height = size_[1],
            depth = smaller(end_slice_, size_[2]) - first_slice_;
  const double taps = 3 + radius_[0] + radius_[1] + radius_[2];
  const int threads = threads_for(taps * channels * planes * width * height * depth / kLanes<R>);

  // The image is divided into blocks by splitting the y axis into strips and the z axis into slabs.
  // Each block also has to filter `radius` rows or slices beyond its edges. To keep that extra work
  // small, limit the number of blocks so that each is several radii thick.
  const i64 max_strips = larger<i64>(height / (8 * radius_[1] + 1), 1),
            max_slabs = larger<i64>(depth / (8 * radius_[2] + 1), 1);
  const i64 ring_bytes = (2 * radius_[2] + 1) * height * width * channels * i64(sizeof(R));
  const i64 strips_for_cache = radius_[2] ? ceil_div(ring_bytes, kRingBytes) : 1;
  i64 strips = smaller(larger(strips_for_cache, ceil_div(height, kMaxThickness)), max_strips);
  // Divide the work among the threads by slabs first. Threads that shared slices would fault on the
  // same huge pages of a new output at the same time, and each would then clear every page.
  i64 slabs = smaller(ceil_div(depth, kMaxThickness), max_slabs);
  slabs *= parts_per_item(planes * slabs, threads, max_slabs / slabs);
  strips *= parts_per_item(planes * strips * slabs, threads, height / strips / (radius_[1] + 1));

  parallel_for(planes * slabs * strips, threads, [&](i64 begin, i64 end) {
    Worker worker(*this, channels, ceil_div(height, strips), ceil_div(depth, slabs), supply,
                  receive);
    for (i64 block = begin; block < end; ++block) {
      const i64 strip = block % strips, slab = block / strips % slabs;
      worker.filter_block(block / strips / slabs, first_slice_ + part_start(depth, slabs, slab),
                          first_slice_ + part_start(depth, slabs, slab + 1),
                          part_start(height, strips, strip), part_start(height, strips, strip + 1));
    }
  });
}

template <class R>
Separable<R> Separable<R>::gaussian(const i64 (&size)[3], const i64 (&radius)[3],
                                    const double (&sigma)[3], i64 padding) {
  Separable filter;
  filter.padding_ = padding;
  for (int a = 0; a < 3; ++a) {
    // With symmetric or circular padding, the padded image is periodic. Filter weights that are one
    // period apart then apply to the same pixel, so they are merged. With zero padding, weights
    // that can only reach padding are dropped.
    const i64 period = period_of(int(padding), size[a]);
    const i64 kept = smaller(radius[a], padding == kConstant ? size[a] - 1 : period / 2);
    const Scratch<double> merged(kept + 1);
    double *sums = merged.data(), total = 1;
    for (i64 k = 0; k <= kept; ++k) sums[k] = k == 0;
    for (i64 k = 1; k <= radius[a]; ++k) {
      const double tap = exp(-0.5 * (k / sigma[a]) * (k / sigma[a]));
      const i64 distance = padding == kConstant ? k : smaller(k % period, period - k % period);
      if (distance <= kept) sums[distance] += distance == 0 ? 2 * tap : tap;
      total += 2 * tap;
    }
    R* const taps = filter.taps_[a].reserve(kept + 1);
    for (i64 k = 0; k <= kept; ++k) taps[k] = R(sums[k] / total);
    filter.size_[a] = size[a];
    filter.radius_[a] = kept;
  }
  if (filter.radius_[2] == 0) {
    // The filter has only one weight along z, so the pass along z is skipped. Apply that weight by
    // multiplying it into the weights along x.
    for (i64 k = 0; k <= filter.radius_[0]; ++k)
      filter.taps_[0].data()[k] *= *filter.taps_[2].data();
  }
  return filter;
}

template <class R>
Separable<R> Separable<R>::box(const i64 (&size)[3], const i64 (&radius)[3]) {
  Separable filter;
  filter.padding_ = kConstant;
  for (int a = 0; a < 3; ++a) {
    R* const taps = filter.taps_[a].reserve(radius[a] + 1);
    for (i64 k = 0; k <= radius[a]; ++k) taps[k] = 1;
    filter.size_[a] = size[a];
    filter.radius_[a] = radius[a];
  }
  return filter;
}

template class Separable<float>;
template class Separable<double>;

}  // namespace stn
