#include "cpu/nearest.h"

#include "cpu/prefetch.h"

namespace stn {
namespace {

int element_bytes(i64 dtype) {
  if (dtype == kUInt8) return 1;
  if (dtype == kFloat16 || dtype == kBFloat16 || dtype == kInt16) return 2;
  return dtype == kFloat32 || dtype == kInt32 ? 4 : 8;
}

// If the image has a floating-point dtype, converts `value` to that dtype, and returns its bit
// pattern in the low bytes of the result. If the image has an integer dtype, ignores `value` and
// returns p.integer_fill.
i64 bits_of(const SampleParams& p, double value) {
  i64 bits = p.integer_fill;
  with_float(p.dtype, [&](auto tag) {
    write(reinterpret_cast<typename decltype(tag)::type*>(&bits), value);
  });
  return bits;
}

// For each point in a tile (a block of output points), the nearest input pixel.
template <class R, int D>
struct NearestPixels {
  // The pixel's offset, which is always inside the image.
  IndexVec<R> offset[kTileRuns<R>];
  // A mask. It is all ones if the point copies the pixel. It is 0 if the point gets the fill value.
  IndexVec<R> found[kTileRuns<R>];
  // True if some coordinate may be NaN or infinite. The caller must then check for such points.
  bool may_be_undefined;

  __attribute__((noinline)) void find(const SampleParams& p, Coordinates<R, D>& at, i64 n, i64 t) {
    using V = Vec<R>;
    Axis<R> axis[D];
    Index<R> stride[D];
    bool is_plain = true;
    for (int a = 0; a < D; ++a) {
      axis[a] = image_axis<R>(p, a), stride[a] = Index<R>(p.image_stride[a]);
      is_plain &= axis[a].padding <= kReplicate;
    }
    V total{};
    // pick(x, a, index) sets `index` to the nearest pixel along axis a. It returns a mask of the
    // lanes that use this pixel instead of the fill value.
    const auto run_with = [&](auto pick) STN_LAMBDA {
      return [&, pick](int r, const V(&point)[D]) STN_LAMBDA {
        IndexVec<R> place{}, inside = ~IndexVec<R>{};
        V sum = point[0], index;
        STN_UNROLL
        for (int a = 0; a < D; ++a) {
          inside &= IndexVec<R>(pick(point[a], a, index));
          place += to_index(index) * stride[a];
          if (a > 0) sum += point[a];
        }
        offset[r] = place, found[r] = inside, total += sum;
      };
    };
    if (is_plain) {
      // is_border[a] is all ones if axis a has border padding (kReplicate). Along such an axis, a
      // point outside the image uses the pixel at the edge instead of the fill value.
      IndexVec<R> is_border[D];
      for (int a = 0; a < D; ++a) is_border[a] = IndexVec<R>{} - (axis[a].padding == kReplicate);
      at.for_each_run(n, t, false, run_with([&](V x, int a, V& index) STN_LAMBDA {
                        const V nearest = round_even(x);
                        index = clamp(nearest, R(0), axis[a].last());
                        return IndexVec<R>(index == nearest) | is_border[a];
                      }));
    } else {
      at.for_each_run(n, t, true, run_with([&](V x, int a, V& index) STN_LAMBDA {
                        const Taps<V, 1> taps = find_taps<1>(x, axis[a]);
                        index = taps.index[0];
                        return taps.weight[0] != R(0);
                      }));
    }
    may_be_undefined = any_nan(total - total);
  }

  // Estimates the memory offset from the input pixels of this tile (block of output points) to
  // those of the next tile. It assumes that the coordinates continue to change at the same rate.
  i64 step_to_next_tile(int runs) const {
    constexpr int kRunsInRow = Tiling<R, D>::kBox[0] / kLanes<R>;
    const int r = runs / 2 / kRunsInRow * kRunsInRow;
    return runs < 2 * kRunsInRow ? 0
                                 : i64(offset[r + kRunsInRow - 1][kLanes<R> - 1]) - offset[r][0];
  }
};

// Copies the nearest input pixel to each output point of a tile (a block of output points), for
// `count` channels. Each vector lane holds one point. `next` is the prefetch distance in the input,
// and `ahead` is the prefetch distance in the output. Both distances are in elements.
template <class R, int D, class Word>
__attribute__((noinline)) void copy_planes(const SampleParams& p, const Tile<R, D>& tile,
                                           const NearestPixels<R, D>& nearest_pixels,
                                           const Word* planes, i64 count, i64 next, i64 ahead,
                                           Word fill, Word* out) {
  constexpr int L = kLanes<R>;
  using Words = Vec<Word, L>;
  const i64 stride = p.image_channel_stride, out_channel_step = p.out_channel_stride;
  const i64 step = p.out_point_stride;
  for (int r = 0, runs = tile.runs; r < runs; ++r) {
    const Index<R>* lanes = lanes_in_memory(nearest_pixels.offset[r]);
    const Words found = convert<Word>(nearest_pixels.found[r]);
    const Word* plane = planes;
    Word* to = out + tile.first[r] * step;
    if (__builtin_expect(step != 1 || tile.count[r] < L, 0)) {
      for (i64 c = 0; c < count; ++c, plane += stride, to += out_channel_step) {
        for (int l = 0; l < tile.count[r]; ++l)
          to[l * step] = nearest_pixels.found[r][l] ? plane[lanes[l]] : fill;
      }
      continue;
    }
    i64 offset[L];
    STN_UNROLL
    for (int l = 0; l < L; ++l) offset[l] = lanes[l];
    for (i64 c = count; c > 0; --c, plane += stride, to += out_channel_step) {
      // This empty asm statement hides the value of `plane` from the optimizer. Without it, the
      // compiler keeps one pointer per SIMD lane and runs out of registers.
      asm("" : "+r"(plane));
      __builtin_prefetch(plane + offset[L / 2] + next);
      __builtin_prefetch(to + ahead, 1);
      Words value;
      if constexpr (sizeof(Word) == 4 && sizeof(R) == 4)
        value = Words(gather<float>(reinterpret_cast<const float*>(plane), offset));
      else
        value = gather_words<Words>(plane, offset);
      store_raw(to, (value & found) | (fill & ~found));
    }
  }
}

// Copies the nearest input pixel to each output point of a tile (a block of output points), for a
// channels_last image. All channels of a pixel are copied together, in pieces of `Piece` bytes. The
// last piece may overlap the one before it.
template <int Piece, class R, int D>
void copy_pixels(const SampleParams& p, const Tile<R, D>& tile,
                 const NearestPixels<R, D>& nearest_pixels, const char* image, const char* fill,
                 char* out) {
  const i64 element = element_bytes(p.dtype), bytes = element * p.channels;
  for (int r = 0, runs = tile.runs; r < runs; ++r) {
    const auto *offset = lanes_in_memory(nearest_pixels.offset[r]),
               *found = lanes_in_memory(nearest_pixels.found[r]);
    char* to = out + tile.first[r] * bytes;
    for (int l = 0, lanes = tile.count[r]; l < lanes; ++l, to += bytes) {
      const char* from = found[l] ? image + offset[l] * element : fill;
      for (i64 i = 0; i < bytes - Piece; i += Piece) memcpy(to + i, from + i, Piece);
      memcpy(to + bytes - Piece, from + bytes - Piece, Piece);
    }
  }
}

template <class R, int D, class Word>
__attribute__((noinline, cold)) void mark_undefined_points(const SampleParams& p,
                                                           const Tile<R, D>& tile, i64 count,
                                                           Word* out) {
  const Word undefined = Word(bits_of(p, p.undefined));
  for (int r = 0; r < tile.runs; ++r) {
    Vec<R> poison{};
    for (int a = 0; a < D; ++a) poison += poison_of(tile.point[r][a], image_axis<R>(p, a));
    for (int l = 0; l < tile.count[r]; ++l) {
      for (i64 c = 0; poison[l] != 0 && c < count; ++c)
        out[(tile.first[r] + l) * p.out_point_stride + c * p.out_channel_stride] = undefined;
    }
  }
}

template <class R, int D, class Word>
void forward(const SampleParams& p, const Word* images, In source, Word* output) {
  const Tiling<R, D> tiling(p.source, true);
  const int threads = threads_for(sampling_cycles(p));
  const bool whole_pixels = p.channels > 1 && p.image_channel_stride == 1 &&
                            p.out_channel_stride == 1 && p.out_point_stride == p.channels;
  const i64 tiles = tiling.tiles(), bytes = p.channels * sizeof(Word);
  const i64 channels_per_thread = ceil_div(p.channels, ceil_div<i64>(threads, p.batch * tiles));
  const i64 block = whole_pixels ? p.channels : smaller(channels_per_pass(p), channels_per_thread);
  const i64 blocks = ceil_div(p.channels, block);
  // The number of channels to copy together. With more channels, their pixels would evict each
  // other from the L1 cache.
  constexpr i64 kTogether = 4;
  const Word fill = Word(bits_of(p, p.fill));
  const std::vector<Word> fill_pixel(whole_pixels ? p.channels : 0, fill);
  const auto copy_whole = bytes >= 32  ? copy_pixels<32, R, D>
                          : bytes >= 8 ? copy_pixels<8, R, D>
                                       : copy_pixels<2, R, D>;

  parallel_for(p.batch * blocks * tiles, threads, [&](i64 begin, i64 end) {
    Coordinates<R, D> coordinates(p, tiling, source);
    const Tile<R, D>& tile = coordinates.tile;
    NearestPixels<R, D> nearest_pixels;
    for (i64 task = begin; task < end; ++task) {
      const i64 n = task / tiles / blocks, first = task / tiles % blocks * block;
      const i64 last = smaller(first + block, p.channels);
      const Word* image = images + image_of(p, n) * p.image_batch_stride;
      Word* out = output + n * p.out_batch_stride;
      nearest_pixels.find(p, coordinates, n, task % tiles);
      if (whole_pixels) {
        copy_whole(p, tile, nearest_pixels, reinterpret_cast<const char*>(image),
                   reinterpret_cast<const char*>(fill_pixel.data()), reinterpret_cast<char*>(out));
      } else {
        const i64 stride = p.image_channel_stride, out_channel_step = p.out_channel_stride;
        const i64 step = nearest_pixels.step_to_next_tile(tile.runs);
        for (i64 c = first; c < last; c += kTogether) {
          // If the image is small, prefetch the next channels. If it is large, prefetch the pixels
          // for the next tile (block of output points).
          const i64 count = smaller(kTogether, last - c);
          const bool small = is_small_image(p);
          copy_planes(p, tile, nearest_pixels, image + c * stride, count,
                      small ? count * stride : step, small ? count * out_channel_step : tile.ahead,
                      fill, out + c * out_channel_step);
        }
      }
      if (!nearest_pixels.may_be_undefined) continue;
      coordinates.move_to(n, task % tiles);
      mark_undefined_points(p, tile, last - first, out + first * p.out_channel_stride);
    }
  });
}

}  // namespace

void sample_nearest(const SampleParams& p, In image, In source, Out output) {
  with_precision_and_rank(p.source, [&](auto real, auto d) {
    const auto run = [&](auto word) {
      using Word = decltype(word);
      forward<decltype(real), d>(p, static_cast<const Word*>(image), source,
                                 static_cast<Word*>(output));
    };
    const int bytes = element_bytes(p.dtype);
    bytes == 1 ? run(u8{}) : bytes == 2 ? run(i16{}) : bytes == 4 ? run(i32{}) : run(i64{});
  });
}

}  // namespace stn
