#include "cpu/image_window.h"

#include "cpu/gather.h"

namespace stn {
namespace {

constexpr i64 kCacheFloats = 128 << 10;  // the number of floats that fit in a small L2 cache
// The maximum number of floats in the buffer that holds a copied image region. Below this limit,
// float32 can represent every offset into the buffer exactly.
constexpr i64 kMaxWindowFloats = 1 << 22;

// This file's fast path copies a region of the image into a buffer, and then samples the copy. That
// is faster than sampling the image directly only if few pixels are copied per output point. This
// function returns the largest number of copied pixels per output point at which copying is still
// faster.
double break_even(int ndim) { return ndim == 2 ? 4 : 6; }

// Interpolates linearly between 2^D pixel values. `near[a]` is the weight of the pixel with the
// lower index along axis a. The arithmetic is the same as in the general sampler (sample.cpp), so
// that the results are bit-identical.
template <int D>
STN_INLINE Floats blend(const Floats* tap, const Floats (&near)[D]) {
  Floats weight[D][2];
  STN_UNROLL
  for (int a = 0; a < D; ++a) weight[a][0] = near[a], weight[a][1] = 1.f - near[a];
  return interpolate<kValue, false>(tap, weight, weight, Floats{});
}

// Returns the derivative of linear interpolation along axis `Along`. `tap` holds the values of the
// pixels around the point, with x varying fastest. `near[a]` is the weight of the pixel with the
// lower index along axis a. The function recurses over the axes from A down to 0.
template <int Along, int A, int D>
STN_INLINE Floats slope_along(const Floats* tap, const Floats (&near)[D]) {
  if constexpr (A < 0) {
    return tap[0];
  } else {
    const Floats a = slope_along<Along, A - 1>(tap, near),
                 b = slope_along<Along, A - 1>(tap + (1 << A), near);
    return A == Along ? b - a : mul_add(a - b, near[A], b);
  }
}

// Returns whether the sum `total` is finite in every lane. Callers use this to check that all terms
// of the sum were finite. If finite terms overflow, the check fails unnecessarily. That is
// harmless, because the caller then just repeats the work with the slower general sampler.
STN_INLINE bool is_finite(Floats total) { return !any_nan(total - total); }

STN_INLINE const float* add_bytes(const float* from, u64 bytes) {
  return reinterpret_cast<const float*>(reinterpret_cast<const char*>(from) + bytes);
}

// Loads the 2^D pixels around each point, for one vector of output points. The pixels come from a
// copy of the image in which each row is interleaved with the row below it, so that vertical
// neighbors form pairs in memory. The same offsets are used for every channel.
template <int D>
struct PairLoader {
  u64 offset[kLanes<float>];
  i64 slice;

  STN_INLINE PairLoader(const IndexVec<float>& offsets, i64 slice_stride) : slice(slice_stride) {
    const i32* lanes = lanes_in_memory(offsets);
    STN_UNROLL
    for (int l = 0; l < kLanes<float>; ++l) offset[l] = u32(lanes[l]);
  }

  STN_INLINE void fetch(const float* cells, Floats (&tap)[1 << D]) const {
    STN_UNROLL
    for (int z = 0; z < D - 1; ++z, cells += slice) {
      Floats four[4];
      load_transposed([&](int l) STN_LAMBDA { return add_bytes(cells, offset[l]); }, four);
      STN_UNROLL
      for (int k = 0; k < 4; ++k) tap[4 * z + k] = four[k / 2 + k % 2 * 2];
    }
  }
};

// Reflects coordinates into the image, for reflection padding. The results are exactly those of the
// general function `bring_inside`, but are computed without a division. This works only for
// coordinates whose distance from the image is less than about one image length. For any other
// coordinate, the caller must use the general sampler (sample.cpp).
struct Mirror {
  float at, period;

  explicit Mirror(const Axis<float>& axis = {})
      : at(axis.padding == kReflect ? 0 : -0.5f), period(2 * (axis.last() - 2 * at)) {}

  template <class V>
  STN_INLINE V distance(V x) const {
    return magnitude(x - at);
  }
  template <class V>
  STN_INLINE V folded(V distance) const {
    return smaller(distance, period - distance) + at;
  }

  // Shrinks the range of pixel indices [low, high] in place. Afterward, the range still contains
  // the pixel index of every coordinate in [first, last]. The pixel index of a coordinate is found
  // by reflecting the coordinate into the image and rounding it down.
  void narrow(float first, float last, float& low, float& high) const {
    const float first_distance = distance(first), last_distance = distance(last), half = period / 2;
    const float nearest = first < at && last > at ? 0 : smaller(first_distance, last_distance);
    const float farthest = larger(first_distance, last_distance);
    if (!(farthest < period)) return;
    low = clamp(round_down(smaller(folded(nearest), folded(farthest))), low, high);
    if (nearest > half || farthest < half)
      high = clamp(round_down(larger(folded(nearest), folded(farthest))), low, high);
  }
};

}  // namespace

WindowPlan::WindowPlan(const SampleParams& p, bool wanted, bool forward) {
  const SourceParams& source = p.source;
  const int ndim = int(source.ndim), lanes = kLanes<float>;
  usable = wanted && kQuads > 0 && can_pair(p) && !source.use_double && p.fill == 0 &&
           p.out_point_stride == 1;
  i64 cells = 1;
  for (int a = 0; usable && a < ndim; ++a)
    cells = smaller(cells * smaller(p.image_size[a] + 4, kMaxWindowFloats), kMaxWindowFloats);
  mirrors = p.padding[0] >= kReflect;
  for (int a = 0; a < ndim; ++a) usable &= mirrors == (p.padding[a] >= kReflect);
  // With `channel_layout`, each lane of a SIMD vector holds a different channel of one pixel. Use
  // this layout only if the channels fill at least three quarters of the lanes.
  channel_layout = forward && p.dtype == kFloat32 && p.image_size[0] >= 4 &&
                   4 * p.channels >= 3 * ceil_div<i64>(p.channels, lanes) * lanes;
  // Each pass over the output computes the interpolation offsets and weights once, and uses them
  // for several channels. The number of channels per pass is a multiple of `together`. With
  // `channel_layout`, `together` is the number of vector lanes. Otherwise it is 3, as in an RGB
  // image.
  const i64 together = channel_layout ? lanes : 3,
            per_cell = channel_layout ? lanes : 2 * smaller<i64>(p.channels, 3);
  const bool fits = cells * per_cell <= kCacheFloats;
  const double points = double(source.size[0] * source.size[1] * source.size[2]);
  // Normally, each batch item copies the image region that it samples into a buffer. If `shared` is
  // true, the whole image is copied instead, and the items that sample it all use that copy. With
  // `channel_layout`, sharing is worthwhile even if the copy is larger than the L2 cache.
  shared = usable && forward && p.batch > p.image_batch &&
           (fits || (channel_layout && cells * per_cell < kMaxWindowFloats)) &&
           double(cells * p.image_batch) <= break_even(ndim) * points * double(p.batch);
  if (source.kind != kAffine && !shared)
    usable &= fits && double(cells) <= break_even(ndim) * points;
  patches = usable && !fits && !shared && has_boxes(source);
  const i64 max_groups = fits ? larger<i64>(kCacheFloats / 2 / (cells * per_cell), 1) : 1;
  const i64 groups = ceil_div(p.channels, together);
  channels =
      usable ? ceil_div(groups, ceil_div(groups, max_groups)) * together : channels_per_pass(p);
}

#if defined(STN_AVX512) || defined(STN_AVX2) || defined(STN_NEON)

// Computes the position and size of the window, which is the image region to copy for one patch (a
// block of output points). Returns false if the region is too large to be worth copying.
template <int D>
bool ImageWindow<D>::place(Coordinates<float, D>& at, i64 n, i64 patch) {
  const Box box = plan_.patches ? tiling_.patch_box(patch) : tiling_.whole_box();
  V corner[D], pixel[D];
  double points = 1, cells = 1;
  for (int a = 0; a < D; ++a) points *= double(box.end[a] - box.begin[a]);
  for (int a = 0; a < D; ++a) {
    const Axis<float> axis = image_axis<float>(p_, a);
    const bool reads_border = axis.padding == kConstant;
    float low = reads_border ? -2 : 0, high = reads_border ? axis.size : axis.last();
    if (p_.source.kind == kAffine && !plan_.shared) {
      const Matrix<float, D>& matrix = at.matrix_of(n);
      // Evaluate only two corners of the patch (the block of output points) to find the smallest
      // and largest input coordinate. That is enough, because an affine function is monotonic along
      // each output axis, even with floating-point rounding.
      for (int j = 0; j < D; ++j) {
        const bool rises = matrix.entry[a][j] > 0;
        const auto end_of = [&](int lane) {
          return rises == bool(lane) ? box.end[j] - 1 : box.begin[j];
        };
        corner[j] = make_lanes<V>(end_of) - output_center<float>(p_.source, j);
      }
      matrix.affine(corner, pixel);
      if (axis.repeats()) {
        Mirror(axis).narrow(pixel[a][0], pixel[a][1], low, high);
      } else {
        const V bounds = clamp(round_down(pixel[a]), low, high);
        low = bounds[0], high = larger(bounds[1], low);
      }
    }
    low_[a] = i64(low);
    size_[a] = i64(high) - low_[a] + 2;
    // A point reads two neighboring pixels along each axis, and both must be in the copied region.
    // So the largest allowed coordinate is slightly less than the index of the region's last pixel.
    // For a point that is clamped to this limit, the interpolation weights have a tiny error. The
    // error has no effect if the point reads only zero padding.
    min_coordinate_[a] = low, max_coordinate_[a] = nextafterf(high + 1, -8);
    if (!reads_border) max_coordinate_[a] = smaller(max_coordinate_[a], axis.last());
    cells *= double(size_[a]);
  }
  stride_[0] = plan_.channel_layout ? L : 2;
  if (cells > break_even(D) * points && !plan_.shared) return false;
  if (cells * double(stride_[0]) > kMaxWindowFloats) return false;
  stride_[1] = size_[0] * stride_[0];
  stride_[2] = size_[1] * stride_[1];
  // Make the buffer two SIMD vectors longer than the region needs. Rows are copied in whole
  // vectors, so copying a row may write past its end.
  floats_ = (ceil_div<i64>(size_[2] * stride_[2], L) + 2) * L;
  return true;
}

// Copies one channel of an image region into the buffer `cells`, interleaving each row with the row
// below it.
template <int D>
template <class T>
void ImageWindow<D>::copy_pairs(const T* plane, float* cells) const {
  const i64 left = larger<i64>(low_[0], 0), down = p_.image_stride[1];
  const i64 ahead = D == 2 ? 6 * down : p_.image_stride[2];
  const i64 width = smaller(low_[0] + size_[0], p_.image_size[0]) - left, height = p_.image_size[1];
  const i64 indent = 2 * (left - low_[0]), row = stride_[1], top = low_[1],
            bottom = top + size_[1] - 1;
  for (i64 z = low_[2]; z < low_[2] + size_[2]; ++z) {
    const bool slice_inside = z >= 0 && z < p_.image_size[2] && width > 0;
    float* to = cells + (z - low_[2]) * stride_[2];
    for (i64 y = top; y < bottom; ++y, to += row) {
      if (!slice_inside || y < -1 || y >= height) {
        for (i64 i = 0; i < row; i += L) store_raw(to + i, V{});
        continue;
      }
      const T* from = plane + z * p_.image_stride[2] + y * down + left;
      const auto interleave = [&](i64 x, V upper, V lower) STN_LAMBDA {
        store_raw(to + indent + 2 * x, shuffle<Zip<0>>(upper, lower));
        store_raw(to + indent + 2 * x + L, shuffle<Zip<1>>(upper, lower));
      };
      store_raw(to, V{});
      if (y >= 0 && y + 1 < height && width >= L) {
        for (i64 x = 0; x < width - L; x += L) {
          __builtin_prefetch(from + ahead + x);
          interleave(x, load<float>(from + x), load<float>(from + down + x));
        }
        __builtin_prefetch(from + ahead + width - 1);
        interleave(width - L, load<float>(from + width - L), load<float>(from + down + width - L));
      } else {
        for (i64 x = 0; x < width; x += L) {
          const auto read_row = [&](i64 dy) STN_LAMBDA {
            if (y + dy < 0 || y + dy >= height) return V{};
            return load<float>(from + dy * down + x, width - x);
          };
          interleave(x, read_row(0), read_row(1));
        }
      }
      store_raw(to + indent + 2 * width, V{});
    }
  }
}

// Copies several channels of an image region into the buffer `cells`, so that each pixel becomes
// one vector with one channel per lane. If `count` is less than the number of lanes, the remaining
// lanes repeat the last channel.
template <int D>
void ImageWindow<D>::copy_channels(const float* planes, i64 count, float* cells) const {
  const i64 left = larger<i64>(low_[0], 0), right = smaller(low_[0] + size_[0], p_.image_size[0]);
  i64 channel[L];
  for (int l = 0; l < L; ++l) channel[l] = smaller<i64>(l, count - 1) * p_.image_channel_stride;
  V* to = reinterpret_cast<V*>(cells);
  for (i64 z = low_[2]; z < low_[2] + size_[2]; ++z) {
    for (i64 y = low_[1]; y < low_[1] + size_[1]; ++y) {
      const bool inside = z >= 0 && z < p_.image_size[2] && y >= 0 && y < p_.image_size[1];
      i64 x = low_[0];
      if (inside && left < right) {
        const float* row = planes + z * p_.image_stride[2] + y * p_.image_stride[1];
        for (; x < left; ++x) *to++ = V{};
        while (x < right) {
          const i64 start = smaller(x, p_.image_size[0] - 4), taken = smaller<i64>(4, right - x);
          V pixel[4];
          load_transposed([&](int l) STN_LAMBDA { return row + channel[l] + start; }, pixel);
          if (taken == 4) {
            for_each_constant<4>([&](auto i) STN_LAMBDA { to[i] = pixel[i]; });
          } else {
            const V spilled[4] = {pixel[0], pixel[1], pixel[2], pixel[3]};
            for (i64 i = 0; i < taken; ++i) to[i] = spilled[x - start + i];
          }
          x += taken, to += taken;
        }
      }
      for (; x < low_[0] + size_[0]; ++x) *to++ = V{};
    }
  }
}

// For each output point of tile t (a block of points), finds the first of the 2^D pixels that are
// interpolated. That pixel's byte offset in the copied image region is stored in `offset_`, and its
// weight along each axis in `near_`. Returns false if a coordinate is not finite, or is too far
// outside the image for `Mirror` to reflect it.
template <int D>
template <bool Mirrors>
bool ImageWindow<D>::locate(Coordinates<float, D>& at, i64 n, i64 t, bool keep_points) {
  float low[D], high[D], stride[D];
  Mirror mirror[D];
  for (int a = 0; a < D; ++a) {
    low[a] = min_coordinate_[a], high[a] = max_coordinate_[a],
    stride[a] = float(stride_[a] * sizeof(float));
    mirror[a] = Mirror(image_axis<float>(p_, a));
  }
  V total{}, beyond{};
  at.for_each_run(n, t, keep_points, [&](int r, const V(&point)[D]) STN_LAMBDA {
    V offset, coordinate_sum;
    STN_UNROLL
    for (int a = 0; a < D; ++a) {
      V x = point[a];
      coordinate_sum = a == 0 ? x : coordinate_sum + x;
      if constexpr (Mirrors) {
        const V distance = mirror[a].distance(x);
        beyond = larger(beyond, distance - mirror[a].period * 0.999f);
        x = mirror[a].folded(distance);
      }
      x = clamp(x, low[a], high[a]);
      const V whole = round_down(x), cell = whole - low[a];
      near_[r][a] = 1.f - (x - whole);
      offset = a == 0 ? cell * stride[a] : mul_add(cell, splat<V>(stride[a]), offset);
    }
    offset_[r] = to_index(offset);
    total += coordinate_sum;
  });
  return is_finite(total) && !any_nonzero(beyond);
}

template <int D>
bool ImageWindow<D>::prepare(Coordinates<float, D>& at, i64 n, i64 t, i64 first, i64 end,
                             bool keep_points) {
  if (!plan_.usable) return false;
  const i64 patch = plan_.patches ? tiling_.patch_of(t) : 0;
  const i64 item = plan_.shared ? image_of(p_, n) : n;
  if (item != item_ || patch != patch_ || first != first_) {
    item_ = item, patch_ = patch, first_ = first;
    if (!(worthwhile_ = place(at, n, patch))) return false;
    const i64 together = plan_.channel_layout ? L : 1;
    float* cells = cells_.reserve(ceil_div(end - first, together) * floats_);
    for (i64 c = first; c < end; c += together, cells += floats_) {
      if (plan_.channel_layout) {
        copy_channels(plane<float>(n, c), end - c, cells);
        continue;
      }
      with_pixel<float>(p_.dtype, [&](auto tag) {
        copy_pairs(plane<typename decltype(tag)::type>(n, c), cells);
      });
    }
  }
  if (!worthwhile_) return false;
  return plan_.mirrors ? locate<true>(at, n, t, keep_points) : locate<false>(at, n, t, keep_points);
}

template <int D>
void ImageWindow<D>::fetch_channels(const float* cells, int r, int lane, V (&tap)[1 << D],
                                    V (&near)[D]) const {
  const float* corner = add_bytes(cells, reinterpret_cast<const u32*>(offset_ + r)[lane]);
  STN_UNROLL
  for (int k = 0; k < 1 << D; ++k)
    tap[k] = load_raw<V>(corner + (k & 1) * L + (k >> 1 & 1) * stride_[1] + (k >> 2) * stride_[2]);
  STN_UNROLL
  for (int a = 0; a < D; ++a)
    near[a] = splat<V>(reinterpret_cast<const float*>(near_[r] + a)[lane]);
}

template <int D>
template <class T>
bool ImageWindow<D>::sample_pairs(const Tile<float, D>& tile, i64 count, T* out) const {
  const i64 ahead = tile.ahead, out_channel_step = p_.out_channel_stride, floats = floats_,
            slice = stride_[2];
  const float *first = cells_.data(), *end = first + count * floats;
  V total{};
  for (int r = 0, runs = tile.runs; r < runs; ++r) {
    const PairLoader<D> pairs(offset_[r], slice);
    const int lanes = tile.count[r];
    T* to = out + tile.first[r];
    V near[D];
    STN_UNROLL
    for (int a = 0; a < D; ++a) near[a] = near_[r][a];
    const float* cells = first;
    do {
      __builtin_prefetch(to + ahead, 1);
      V tap[1 << D];
      pairs.fetch(cells, tap);
      const V value = blend(tap, near);
      total += value;
      store(to, value, lanes);
      to += out_channel_step;
    } while ((cells += floats) != end);
  }
  return is_finite(total);
}

template <int D>
bool ImageWindow<D>::sample_channels(const Tile<float, D>& tile, const float* cells, i64 count,
                                     float* out) const {
  const i64 out_channel_step = p_.out_channel_stride;
  V total{};
  for (int r = 0, runs = tile.runs; r < runs; ++r) {
    for (int lane = 0, lanes = tile.count[r]; lane < lanes; lane += 4) {
      V value[4];
      for_each_constant<4>([&](auto j) STN_LAMBDA {
        V tap[1 << D], near[D];
        fetch_channels(cells, r, lane + j, tap, near);
        value[j] = blend(tap, near);
      });
      total += (value[0] + value[1]) + (value[2] + value[3]);
      float* to = out + tile.first[r] + lane;
      if (count >= L && lane + 4 <= lanes) {
        store_transposed(value, [&](int l, Quad four)
                                    STN_LAMBDA { store_raw(to + l * out_channel_step, four); });
        continue;
      }
      store_transposed(value, [&](int l, Quad four) STN_LAMBDA {
        if (l < count) store_raw(to + l * out_channel_step, four, lanes - lane);
      });
    }
  }
  return is_finite(total);
}

template <int D>
bool ImageWindow<D>::sample(Coordinates<float, D>& at, i64 n, i64 t, i64 first, i64 end,
                            Out output) {
  if (!prepare(at, n, t, first, end, false)) return false;
  const i64 start = n * p_.out_batch_stride + first * p_.out_channel_stride;
  bool finite = true;
  if (plan_.channel_layout) {
    for (i64 c = 0; finite && first + c < end; c += L) {
      finite = sample_channels(at.tile, cells_.data() + c / L * floats_, end - first - c,
                               static_cast<float*>(output) + start + c * p_.out_channel_stride);
    }
  } else {
    with_pixel<float>(p_.dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      finite = sample_pairs(at.tile, end - first, static_cast<T*>(output) + start);
    });
  }
  return finite;
}

// Computes the gradient with respect to the coordinates of a tile (a block of output points),
// summed over `count` channels. The interpolation's derivative is linear in the pixel values, so it
// need not be computed per channel. Instead, each channel's pixels are multiplied by that channel's
// output gradient, and the derivative is computed once, from the sum of these products.
template <int D>
template <class T>
void ImageWindow<D>::differentiate_pairs(const Tile<float, D>& tile, i64 count, const T* grads) {
  const i64 ahead = tile.ahead, out_channel_step = p_.out_channel_stride, floats = floats_,
            slice = stride_[2];
  const float* cells = cells_.data();
  for (int r = 0, runs = tile.runs; r < runs; ++r) {
    const PairLoader<D> pairs(offset_[r], slice);
    V sum[1 << D];
    const auto add_plane = [&](i64 c, auto is_first) STN_LAMBDA {
      const T* from = grads + c * out_channel_step + tile.first[r];
      __builtin_prefetch(from + ahead);
      const V g = load<float>(from, tile.count[r]);
      V tap[1 << D];
      pairs.fetch(cells + c * floats, tap);
      STN_UNROLL
      for (int k = 0; k < 1 << D; ++k) sum[k] = is_first ? tap[k] * g : mul_add(tap[k], g, sum[k]);
    };
    add_plane(0, std::true_type{});
    for (i64 c = 1; c < count; ++c) add_plane(c, std::false_type{});
    for_each_constant<D>([&](auto a)
                             STN_LAMBDA { slope_[r][a] = slope_along<a, D - 1>(sum, near_[r]); });
  }
}

template <int D>
bool ImageWindow<D>::differentiate(Coordinates<float, D>& at, i64 n, i64 t, i64 first, i64 end,
                                   In grads, V (*sum)[D + 1]) {
  if (!prepare(at, n, t, first, end, true)) return false;
  const int runs = at.tile.runs;
  const i64 start = n * p_.out_batch_stride + first * p_.out_channel_stride;
  with_pixel<float>(p_.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (!std::is_integral_v<T>)
      differentiate_pairs(at.tile, end - first, static_cast<const T*>(grads) + start);
  });
  for (int a = 0; a < D; ++a) {
    const Axis<float> axis = image_axis<float>(p_, a);
    const Mirror mirror(axis);
    for (int r = 0; axis.padding != kConstant && r < runs; ++r) {
      V x = at.tile.point[r][a], slope = slope_[r][a];
      if (plan_.mirrors) {
        const V distance = mirror.distance(x);
        slope = (x < mirror.at) ^ (distance > mirror.period / 2) ? -slope : slope;
        x = mirror.folded(distance);
      }
      slope_[r][a] = (x > 0.f) & (x < axis.last()) ? slope : slope * 0.f;
    }
  }
  V total{};
  for (int r = 0; r < runs; ++r) {
    STN_UNROLL
    for (int a = 0; a < D; ++a) total += sum[r][a] = slope_[r][a];
  }
  return is_finite(total);
}

template class ImageWindow<2>;
template class ImageWindow<3>;

#endif

}  // namespace stn
