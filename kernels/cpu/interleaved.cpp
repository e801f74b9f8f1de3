#include "cpu/interleaved.h"

#include "cpu/interpolate.h"
#include "cpu/prefetch.h"

#if defined(STN_AVX512) || defined(STN_AVX2) || defined(STN_NEON)

namespace stn {
namespace {

constexpr int L = kLanes<float>;
using Bytes = Vec<u8, 4 * L>;
using Run = Stencil<Bilinear>;

template <class F>
STN_INLINE void with_channels(i64 channels, F body) {
  if (channels == 2) return body(std::integral_constant<int, 2>{});
  if (channels == 3) return body(std::integral_constant<int, 3>{});
  body(std::integral_constant<int, 4>{});
}

// Byte B of each lane.
template <int B>
STN_INLINE Floats byte_of(Floats words) {
#if defined(STN_AVX512) || defined(STN_AVX2)
  // An index with its top bit set gives zero.
  const auto pick =
      make_lanes<Vec<u32>>([](int l) STN_LAMBDA { return 0x80808000 + l % 4 * 4 + B; });
  using Register = decltype(STN_X86(set1_epi32)(0));
  return convert<float>(Vec<i32>(STN_X86(shuffle_epi8)(Register(words), Register(pick))));
#else
  return convert<float>(Vec<i32>(Vec<u32>(words) >> 8 * B & 0xff));
#endif
}

// tap[c] gets the four taps of channel c.
template <int C>
STN_INLINE void fetch(const u8* image, i64 row_stride, const Run& run, Floats (&tap)[C][4]) {
  // Eight bytes may be more than two pixels. The rest is taken from between the rows, since after
  // the lower one the image may end.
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
STN_INLINE void fetch(const float* image, i64 row_stride, const Run& run, Floats (&tap)[C][4]) {
  const i32* offset = lanes_in_memory(run.offset[0][0]);
  for_each_constant<2>([&](auto y) STN_LAMBDA {
    const float* row = image + y * row_stride;
    // The first four floats of the two pixels, and the last four.
    Floats head[4], tail[4];
    load_across([&](int l) STN_LAMBDA { return row + offset[l]; }, head);
    if constexpr (C > 2)
      load_across([&](int l) STN_LAMBDA { return row + offset[l] + 2 * C - 4; }, tail);
    for_each_constant<2 * C>([&](auto i) STN_LAMBDA {
      if constexpr (i < 4)
        tap[i % C][2 * y + i / C] = head[i];
      else
        tap[i % C][2 * y + i / C] = tail[i + 4 - 2 * C];
    });
  });
}

// Moves the first C bytes of each lane to the front of its quad, and then those of all quads.
template <int C>
struct CloseUpQuads {
  static constexpr int from(int i, int) { return i / 16 * 16 + i % 16 / C % 4 * 4 + i % 16 % C; }
};
template <int C>
struct CloseUpWords {
  static constexpr int from(int i, int n) { return (i / C * 4 + i % C) % n; }
};

template <int C>
STN_INLINE void store_pixels(u8* to, const Floats (&value)[C], int count) {
  Vec<i32> words{};
  // Linear weights keep a value within a rounding of [0, 255], so it needs no clamp.
  STN_UNROLL
  for (int c = 0; c < C; ++c) words |= to_index(round_even(value[c])) << 8 * c;
  if constexpr (C < 4) {
    words = Vec<i32>(shuffle<CloseUpQuads<C>>(Bytes(words), Bytes(words)));
    words = shuffle<CloseUpWords<C>>(words, words);
  }
  if (__builtin_expect(count == L, 1)) return store_raw(to, words, C * L / 4);
  memcpy(to, lanes_in_memory(words), C * count);
}

template <int C>
STN_INLINE void store_pixels(float* to, const Floats (&value)[C], int count) {
  Floats four[4] = {value[0], value[1], value[2 % C], value[C - 1]};
  if (__builtin_expect(count == L, 1)) {
    // A whole quad is one store, and the next point's overwrites the float too many.
    return store_across(four, [&](int l, Quad pixel) STN_LAMBDA {
      store_raw(to + l * C, pixel, C == 3 && l < L - 1 ? 4 : C);
    });
  }
  store_across(four, [&](int l, Quad pixel) STN_LAMBDA {
    if (l < count) store_raw(to + l * C, pixel, C);
  });
}

// Asks for what the next tile will read where this run does.
template <class T>
STN_INLINE void prefetch_lanes(const T* ahead, const Run& run) {
  STN_UNROLL
  for (int l = 1; l < L; l += sizeof(T) == 1 ? 4 : 2)
    __builtin_prefetch(ahead + lanes_in_memory(run.offset[0][0])[l]);
}

template <int C, class T>
__attribute__((noinline, cold)) void sample_with_care(const T* image, i64 row_stride,
                                                      const Run& run, T* to, int count) {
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
    const Run& run = stencils.run[r];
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
        sample_with_care<C>(image, row_stride, run, to, tile.count[r]);
        continue;
      }
    }
    store_pixels(to, value, tile.count[r]);
  }
}

template <int C>
__attribute__((noinline, cold)) void differentiate_with_care(const SampleParams& p, const Run& run,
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

// The derivative is linear in the taps, so those of all channels are weighted and added up first.
template <int C>
void differentiate_runs(const SampleParams& p, const Tile<float, 2>& tile,
                        const Stencils<Bilinear>& stencils, const float* image, const float* grads,
                        Floats (*sum)[3]) {
  const i64 step = p.out_point_stride, apart = p.out_channel_stride, ahead = tile.ahead * step;
  // Loading a quad for each point reads into the next one, so the last run goes the slow way.
  const i64 quads_end = step == C && apart == 1 ? p.source.size[0] * p.source.size[1] - L : 0;
  const float* upcoming = image + p.image_stride[1] + step_to_next_tile(p, tile);
  for (int r = 0, runs = tile.runs; r < runs; ++r) {
    const Run& run = stencils.run[r];
    const float* from = grads + tile.first[r] * step;
    Floats g[4], tap[C][4], weighted[4], total, next[2];
    __builtin_prefetch(from + ahead), __builtin_prefetch(from + ahead + L * step / 2);
    if (tile.first[r] < quads_end) {
      load_across([&](int l) STN_LAMBDA { return from + l * C; }, g);
    } else {
      STN_UNROLL
      for (int c = 0; c < C; ++c) g[c] = load_strided<float>(from + c * apart, step, tile.count[r]);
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
      differentiate_with_care<C>(p, run, slopes, image, from, tile.count[r], sum[r]);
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
