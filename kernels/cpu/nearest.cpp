#include "cpu/nearest.h"

#include "cpu/nearest_pixels.h"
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
    const auto marked = is_undefined(p, tile.point[r]);
    for (int l = 0; l < tile.count[r]; ++l) {
      for (i64 c = 0; marked[l] && c < count; ++c)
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
