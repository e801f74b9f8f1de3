#include "cpu/interleaved.h"

#include "cpu/interpolate.h"
#include "cpu/prefetch.h"

#if defined(STN_AVX512) || defined(STN_AVX2) || defined(STN_NEON)

namespace stn {
namespace {

constexpr int L = kLanes<float>;
using Bytes = Vec<u8, 4 * L>;
using RunStencil = Stencil<Bilinear>;

template <class F>
STN_INLINE void with_channels(i64 channels, F body) {
  if (channels == 2) return body(std::integral_constant<int, 2>{});
  if (channels == 3) return body(std::integral_constant<int, 3>{});
  body(std::integral_constant<int, 4>{});
}

// Loads the 2x2 pixels of a uint8 image that surround each sampling point in `run`. `run` describes
// one SIMD vector of points. tap[c] receives the four values of channel c.
template <int C>
STN_INLINE void fetch(const u8* image, i64 row_stride, const RunStencil& run, Floats (&tap)[C][4]) {
  // Each load reads eight bytes, which may be more than two pixels. In the upper row the extra
  // bytes follow the pixels. In the lower row they precede the pixels, so that the load never
  // passes the end of the image.
  constexpr int kSpare = 8 - 2 * C;
  const u8* row[2] = {image, image + row_stride - kSpare};
  Floats words[4];
  gather_eight_bytes(row, run.offset[0][0], words);
  for_each_constant<4 * C>([&](auto i) STN_LAMBDA {
    constexpr int at = i < 2 * C ? i : i + 2 * kSpare;
    tap[i % C][i / C] = byte_of<at % 4>(words[at / 4]);
  });
}

template <int C>
STN_INLINE void fetch(const float* image, i64 row_stride, const RunStencil& run,
                      Floats (&tap)[C][4]) {
  const i32* offset = lanes_in_memory(run.offset[0][0]);
  for_each_constant<2>([&](auto y) STN_LAMBDA {
    const float* row = image + y * row_stride;
    // Two adjacent pixels have 2 * C floats. `head` gets the first four and `tail` the last four.
    Floats head[4], tail[4];
    load_transposed([&](int l) STN_LAMBDA { return row + offset[l]; }, head);
    if constexpr (C > 2)
      load_transposed([&](int l) STN_LAMBDA { return row + offset[l] + 2 * C - 4; }, tail);
    for_each_constant<2 * C>([&](auto i) STN_LAMBDA {
      if constexpr (i < 4)
        tap[i % C][2 * y + i / C] = head[i];
      else
        tap[i % C][2 * y + i / C] = tail[i + 4 - 2 * C];
    });
  });
}

// Shuffle patterns that remove the gaps between pixels. Before the shuffles, each pixel has its own
// 4-byte lane and uses only C of those bytes. CompactQuads moves the used bytes to the start of
// each 16-byte group. CompactWords then closes the gaps between the groups.
template <int C>
struct CompactQuads {
  static constexpr int from(int i, int) { return i / 16 * 16 + i % 16 / C % 4 * 4 + i % 16 % C; }
};
template <int C>
struct CompactWords {
  static constexpr int from(int i, int n) { return (i / C * 4 + i % C) % n; }
};

template <int C>
STN_INLINE void store_pixels(u8* to, const Floats (&value)[C], int count) {
  Vec<i32> words{};
  // No clamp is needed, because an interpolated value can lie outside [0, 255] only by a rounding
  // error.
  STN_UNROLL
  for (int c = 0; c < C; ++c) words |= to_index(round_even(value[c])) << 8 * c;
  if constexpr (C < 4) {
    words = Vec<i32>(shuffle<CompactQuads<C>>(Bytes(words), Bytes(words)));
    words = shuffle<CompactWords<C>>(words, words);
  }
  if (__builtin_expect(count == L, 1)) return store_raw(to, words, C * L / 4);
  memcpy(to, lanes_in_memory(words), C * count);
}

template <int C>
STN_INLINE void store_pixels(float* to, const Floats (&value)[C], int count) {
  Floats four[4] = {value[0], value[1], value[2 % C], value[C - 1]};
  if (__builtin_expect(count == L, 1)) {
    // With three channels, store four floats per point anyway, because that takes only one
    // instruction. The next point's store overwrites the extra float. For the last point of the
    // vector, store only three floats.
    return store_transposed(four, [&](int l, Quad pixel) STN_LAMBDA {
      store_raw(to + l * C, pixel, C == 3 && l < L - 1 ? 4 : C);
    });
  }
  store_transposed(four, [&](int l, Quad pixel) STN_LAMBDA {
    if (l < count) store_raw(to + l * C, pixel, C);
  });
}

// Prefetches the input pixels that the next tile (block of output points) will probably read. `run`
// holds the pixel offsets that some points of the current tile read. The next tile is assumed to
// read the same pattern, shifted by a constant. `ahead` is the image's address plus that shift.
template <class T>
STN_INLINE void prefetch_lanes(const T* ahead, const RunStencil& run) {
  STN_UNROLL
  for (int l = 1; l < L; l += sizeof(T) == 1 ? 4 : 2)
    __builtin_prefetch(ahead + lanes_in_memory(run.offset[0][0])[l]);
}

template <int C, class T>
__attribute__((noinline, cold)) void sample_nan_safe(const T* image, i64 row_stride,
                                                     const RunStencil& run, T* to, int count) {
  Floats tap[C][4], value[C];
  fetch(image, row_stride, run, tap);
  for (int c = 0; c < C; ++c)
    value[c] = interpolate<kValue>(tap[c], run.weight, run.weight, run.background);
  store_pixels(to, value, count);
}

template <int C, class T>
void sample_runs(const SampleParams& p, const Tile<float, 2>& tile,
                 const Stencils<Bilinear>& stencils, const T* image, T* out) {
  const i64 row_stride = p.image_stride[1], ahead = tile.ahead * C;
  const T* upcoming = image + row_stride + step_to_next_tile(p, tile);
  for (int r = 0, runs = tile.runs; r < runs; ++r) {
    const RunStencil& run = stencils.run[r];
    T* to = out + tile.first[r] * C;
    STN_UNROLL
    for (int i = 0; i < C * L; i += 64 / sizeof(T)) __builtin_prefetch(to + ahead + i, 1);
    Floats value[C], all{};
    STN_UNROLL
    for (int c = 0; c < C; ++c) value[c] = run.background;
    if (stencils.touches_image[r]) {
      prefetch_lanes(upcoming, run);
      Floats tap[C][4];
      fetch(image, row_stride, run, tap);
      STN_UNROLL
      for (int c = 0; c < C; ++c) {
        value[c] = interpolate<kValue, false>(tap[c], run.weight, run.weight, value[c]);
        all = c == 0 ? value[c] : all + value[c];
      }
      if (std::is_same_v<T, float> && __builtin_expect(any_nan(all), 0)) {
        sample_nan_safe<C>(image, row_stride, run, to, tile.count[r]);
        continue;
      }
    }
    store_pixels(to, value, tile.count[r]);
  }
}

template <int C>
__attribute__((noinline, cold)) void differentiate_nan_safe(const SampleParams& p,
                                                            const RunStencil& run,
                                                            const Slopes<Bilinear>& slopes,
                                                            const float* image, const float* grads,
                                                            int count, Floats* sum) {
  Floats tap[C][4];
  fetch(image, p.image_stride[1], run, tap);
  for (int c = 0; c < C; ++c) {
    const Floats g =
        load_strided<float>(grads + c * p.out_channel_stride, p.out_point_stride, count);
    add_derivatives(tap[c], run.weight, slopes, g, sum);
  }
}

// Computes the gradient with respect to the sampling coordinates of a tile (a block of output
// points), and adds it to `sum`. The interpolation's derivative is linear in the pixel values, so
// it need not be computed per channel. Instead, each channel's pixels are multiplied by that
// channel's output gradient and summed over the channels. The derivative is computed from that sum.
template <int C>
void differentiate_runs(const SampleParams& p, const Tile<float, 2>& tile,
                        const Stencils<Bilinear>& stencils, const float* image, const float* grads,
                        Floats (*sum)[3]) {
  const i64 step = p.out_point_stride, out_channel_step = p.out_channel_stride,
            ahead = tile.ahead * step;
  // load_transposed() reads four floats of `grads` per point, even if a point has fewer channels.
  // It could thus read past the end of the tensor, so it is used only for vectors of points that
  // start before `quads_end`. All others use the slower load_strided().
  const i64 quads_end =
      step == C && out_channel_step == 1 ? p.source.size[0] * p.source.size[1] - L : 0;
  const float* upcoming = image + p.image_stride[1] + step_to_next_tile(p, tile);
  for (int r = 0, runs = tile.runs; r < runs; ++r) {
    const RunStencil& run = stencils.run[r];
    const float* from = grads + tile.first[r] * step;
    Floats g[4], tap[C][4], weighted[4], total, next[2];
    __builtin_prefetch(from + ahead), __builtin_prefetch(from + ahead + L * step / 2);
    if (tile.first[r] < quads_end) {
      load_transposed([&](int l) STN_LAMBDA { return from + l * C; }, g);
    } else {
      STN_UNROLL
      for (int c = 0; c < C; ++c)
        g[c] = load_strided<float>(from + c * out_channel_step, step, tile.count[r]);
    }
    prefetch_lanes(upcoming, run);
    fetch(image, p.image_stride[1], run, tap);
    STN_UNROLL
    for (int c = 0; c < C; ++c) {
      total = c == 0 ? g[c] : total + g[c];
      STN_UNROLL
      for (int k = 0; k < 4; ++k)
        weighted[k] = c == 0 ? tap[c][k] * g[c] : mul_add(tap[c][k], g[c], weighted[k]);
    }
    const Slopes<Bilinear>& slopes = stencils.slopes[r];
    for_each_constant<2>([&](auto a) STN_LAMBDA {
      const Floats rest = mul_add(slopes.background[a], total, sum[r][a]);
      next[a] = interpolate<a, false>(weighted, run.weight, slopes.tap, rest);
    });
    if (const Floats both = next[0] + next[1]; __builtin_expect(any_nan(both - both), 0))
      differentiate_nan_safe<C>(p, run, slopes, image, from, tile.count[r], sum[r]);
    else
      sum[r][0] = next[0], sum[r][1] = next[1];
  }
}

}  // namespace

template <class T>
void sample_interleaved(const SampleParams& p, const Tile<float, 2>& tile,
                        const Stencils<Bilinear>& stencils, const T* image, T* out) {
  with_channels(p.channels, [&](auto c) { sample_runs<c>(p, tile, stencils, image, out); });
}

template void sample_interleaved(const SampleParams&, const Tile<float, 2>&,
                                 const Stencils<Bilinear>&, const u8*, u8*);
template void sample_interleaved(const SampleParams&, const Tile<float, 2>&,
                                 const Stencils<Bilinear>&, const float*, float*);

void differentiate_interleaved(const SampleParams& p, const Tile<float, 2>& tile,
                               const Stencils<Bilinear>& stencils, const float* image,
                               const float* grads, Floats (*sum)[3]) {
  with_channels(p.channels,
                [&](auto c) { differentiate_runs<c>(p, tile, stencils, image, grads, sum); });
}

}  // namespace stn

#endif
