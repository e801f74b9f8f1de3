#include "cpu/affine_images.h"

#include <atomic>

#include "cpu/prefetch.h"
#include "cpu/transpose.h"

namespace stn {

#if defined(STN_AVX512) || defined(STN_AVX2) || defined(STN_NEON)

namespace {

constexpr int L = kLanes<float>;
using Affine = Matrix<float, 2>;

// The output is processed in blocks, so that a rotation reads few cache lines. A block has about
// kSide x kSide points, but an output of up to kMaxWidth columns is not divided into columns.
constexpr i64 kSide = 64, kMaxWidth = 128;

struct Block {
  i64 left, right, top, bottom;
};

i64 block_width(const SampleParams& p) {
  const i64 width = p.source.size[0];
  return width <= kMaxWidth ? width : ceil_div<i64>(width, ceil_div(width, kSide) * L) * L;
}

// Calls make_worker() in each thread, and then worker(n, matrix, block) for each block of each
// batch item n. Every block is at least one vector wide.
template <class F>
void for_each_block(const SampleParams& p, In source, F make_worker) {
  const i64 width = p.source.size[0], height = p.source.size[1], step = block_width(p);
  const i64 bands = ceil_div(height, kSide);
  parallel_for(p.batch * bands, threads_for(sampling_cycles(p)), [&](i64 begin, i64 end) {
    auto worker = make_worker();
    for (i64 task = begin; task < end; ++task) {
      const i64 n = task / bands, band = task % bands;
      const Affine matrix = load_matrix<float, 2>(p.source, source, p.source.batch == 1 ? 0 : n);
      const i64 top = part_start(height, bands, band), bottom = part_start(height, bands, band + 1);
      for (i64 x = 0; x < width; x += step)
        worker(n, matrix, Block{smaller(x, width - L), smaller(x + step, width), top, bottom});
    }
  });
}

// For each run (vector of points) of the block, calls locate(point) with its coordinates in the
// image. The result is later passed to write(located, first), where `first` is the flat index of
// the run's first point. The last run of a row may overlap the one before it. `locate` works one
// row ahead, so it also sees the row below the block, and must not read the image.
template <class Locate, class Write>
STN_INLINE void walk(const SampleParams& p, const Affine m, const Block block, Locate locate,
                     Write write) {
  const i64 width = p.source.size[0], runs = ceil_div<i64>(block.right - block.left, L);
  struct Run {
    Floats x;
    std::invoke_result_t<Locate, const Floats (&)[2]> located;
    i64 column;
  } row[kMaxWidth / L];
  Floats y = splat<Floats>(float(block.top) - output_center<float>(p.source, 1));
  const auto locate_run = [&](Run& run) STN_LAMBDA {
    Floats point[2];
    m.affine({run.x, y}, point);
    run.located = locate(point);
  };
  for (i64 r = 0; r < runs; ++r) {
    row[r].column = smaller(block.left + r * L, block.right - L);
    row[r].x = lane_numbers<Floats>() + (float(row[r].column) - output_center<float>(p.source, 0));
    locate_run(row[r]);
  }
  for (i64 i = block.top; i < block.bottom; ++i) {
    y += 1.f;
    for (Run* run = row; run < row + runs; ++run) {
      write(run->located, i * width + run->column);
      locate_run(*run);
    }
  }
}

// Samples one block of C channels in nearest mode. `Word` is an integer of the size of an element.
template <int C, class Word>
__attribute__((noinline)) void copy_nearest(const SampleParams& p, const Affine& m, Block block,
                                            const Word* image, Word fill, Word* out) {
  using Words = Vec<Word, L>;
  struct Pixels {
    Vec<u32> offset;
    Vec<i32> found;
  };
  // Adding kRound rounds a coordinate to an integer, and puts that integer in the low bits. A
  // coordinate that is too large for this gives an index outside the image. Adding kSign to both
  // sides turns an unsigned comparison into a signed one, which AVX2 has.
  constexpr float kRound = 0x1.8p23f;
  constexpr u32 kSign = 0x80000000;
  const i32 limit[2] = {i32(p.image_size[0] + kSign), i32(p.image_size[1] + kSign)};
  const u32 row = u32(p.image_stride[1]);
  const auto locate = [&](const Floats(&point)[2]) STN_LAMBDA {
    const Vec<u32> x = Vec<u32>(point[0] + kRound) - bit_cast<u32>(kRound),
                   y = Vec<u32>(point[1] + kRound) - bit_cast<u32>(kRound);
    const Vec<i32> found = (Vec<i32>(x + kSign) < limit[0]) & (Vec<i32>(y + kSign) < limit[1]);
    return Pixels{(y * row + x) & Vec<u32>(found), found};
  };

  const i64 stride = p.image_channel_stride, out_stride = p.out_channel_stride;
  const i64 width = p.source.size[0], points = width * p.source.size[1], pixels = image_pixels(p);
  const i64 columns = block.right - block.left, ahead = columns < width ? columns : C * points;
  // upcoming(offset) returns an address in the input to prefetch, for a run that reads `offset`.
  const auto copy = [&](auto upcoming) STN_LAMBDA {
    walk(p, m, block, locate, [&](const Pixels& nearest, i64 first) STN_LAMBDA {
      const u32* offset = lanes_in_memory(nearest.offset);
      const Words found = convert<Word>(nearest.found);
      const Word* next = upcoming(offset[L - 1]);
      Words value[C];
      STN_UNROLL
      for (int c = 0; c < C; ++c) {
        if constexpr (sizeof(Word) == 4)
          value[c] = Words(gather_four_bytes(image + c * stride, offset));
        else
          value[c] = gather_words<Words>(image + c * stride, offset);
      }
      STN_UNROLL
      for (int c = 0; c < C; ++c) {
        __builtin_prefetch(next + c * stride, 0, 2);
        __builtin_prefetch(out + first + c * out_stride + ahead, 1);
        store_raw(out + first + c * out_stride, (value[c] & found) | (fill & ~found));
      }
    });
  };

  // Prefetch the next image in memory order if the images are narrow, or if the batch is too large
  // for the cache. Otherwise prefetch the pixels of the next block to the right.
  const bool streams = columns == width || !fits_cache(p, C * p.image_batch / 4);
  if (streams && p.image_batch > 1 && fits_cache(p, C) && pixels <= 8 * points) {
    const i64 done = block.top * width + block.left * (block.bottom - block.top);
    const Word* next = image + p.image_batch_stride + done * pixels / points;
    copy([&, step = L * pixels / points](u32) STN_LAMBDA { return next += step; });
  } else {
    const auto shift = [&](int a) { return i64(clamp(m.entry[a][0], -8.f, 8.f) * columns); };
    const Word* shifted = image + shift(0) + shift(1) * p.image_stride[1];
    copy([&](u32 offset) STN_LAMBDA { return shifted + offset; });
  }
}

template <class Word>
bool warp_nearest(const SampleParams& p, In images, In source, Word fill, Out output) {
  const auto copy = p.channels == 1 ? copy_nearest<1, Word> : copy_nearest<3, Word>;
  // If a matrix holds a NaN or an infinity, the general sampler writes the whole output again. That
  // is too rare to check the matrices in advance.
  std::atomic<bool> finite{true};
  for_each_block(p, source, [&] {
    return [&](i64 n, const Affine& m, Block block) {
      if (!is_finite(m)) finite = false;
      copy(p, m, block, static_cast<const Word*>(images) + image_of(p, n) * p.image_batch_stride,
           fill, static_cast<Word*>(output) + n * p.out_batch_stride);
    };
  });
  return finite;
}

// Samples blocks of a gray uint8 image in linear mode. The region that a block reads is first
// copied into a buffer, the window, which has zeros outside the image. Each row of the window is
// interleaved with the next, so one four-byte load fetches the four pixels around a point.
class ByteWindow {
 public:
  static constexpr int kCopied = 16;  // the number of pixels that are copied at once

  explicit ByteWindow(const SampleParams& p) : p_(p) {}

  // Returns whether a block's window is small enough to be worth copying.
  static bool pays(const SampleParams& p, const Affine& m) {
    const float width = float(block_width(p)), height = float(smaller(p.source.size[1], kSide));
    const auto extent = [&](int a) {
      return magnitude(m.entry[a][0]) * width + magnitude(m.entry[a][1]) * height + 2;
    };
    return is_finite(m) && (extent(0) + kCopied) * extent(1) <= 12 * width * height;
  }

  void sample(const Affine& m, Block block, const u8* plane, u8* out) {
    const bool inside = place(m, block);
    copy(plane, inside);
    inside ? interpolate_block<false>(m, block, out) : interpolate_block<true>(m, block, out);
  }

 private:
  // Finds the region that the block reads, and returns whether it lies inside the image. An affine
  // function is monotonic along each axis even with rounding, so the block's corners decide this.
  bool place(const Affine& m, Block block) {
    const auto x = [&](int i) { return i % 2 ? block.left : block.right - 1; };
    const auto y = [&](int i) { return i / 2 % 2 ? block.top : block.bottom - 1; };
    Floats corner[2];
    m.affine({make_lanes<Floats>(x) - output_center<float>(p_.source, 0),
              make_lanes<Floats>(y) - output_center<float>(p_.source, 1)},
             corner);
    bool inside = true;
    for (int a = 0; a < 2; ++a) {
      const Floats& c = corner[a];
      const float low = smaller(smaller(c[0], c[1]), smaller(c[2], c[3])),
                  high = larger(larger(c[0], c[1]), larger(c[2], c[3]));
      const Axis<float> axis = image_axis<float>(p_, a);
      min_[a] = axis.padding == kConstant ? -1 : 0;
      max_[a] = axis.padding == kConstant ? axis.size : axis.last();
      begin_[a] = i64(round_down(clamp(low, min_[a], max_[a])));
      end_[a] = i64(round_down(clamp(high, min_[a], max_[a]))) + 2;
      inside &= low >= 0 && high < axis.last();
    }
    // Widen the region until it has kCopied columns inside the image.
    begin_[0] = smaller(begin_[0], p_.image_size[0] - kCopied);
    end_[0] = larger(end_[0], larger<i64>(begin_[0], 0) + kCopied);
    return inside;
  }

  i64 row_bytes() const { return 2 * (end_[0] - begin_[0]); }

  void copy(const u8* plane, bool inside) {
    using Bytes = Vec<u8, kCopied>;
    const i64 row = row_bytes(), bytes = row * (end_[1] - begin_[1] - 1);
    const i64 left = larger<i64>(begin_[0], 0), count = smaller(end_[0], p_.image_size[0]) - left;
    const i64 height = p_.image_size[1], down = p_.image_stride[1];
    u8* to = cells_.reserve(bytes);
    if (!inside) memset(to, 0, bytes);
    to += 2 * (left - begin_[0]);
    for (i64 y = begin_[1], end = smaller(end_[1] - 1, height); y < end; ++y, to += row) {
      const u8 *upper = plane + larger<i64>(y, 0) * down + left,
               *lower = plane + smaller(y + 1, height - 1) * down + left;
      const u8 has_upper = y >= 0 ? 0xff : 0, has_lower = y + 1 < height ? 0xff : 0;
      __builtin_prefetch(lower + 8 * down), __builtin_prefetch(lower + 8 * down + count / 2);
      __builtin_prefetch(lower + 8 * down + count - 1);
      for_each_full_group<kCopied>(count, [&](i64 x) STN_LAMBDA {
        const Bytes a = load_raw<Bytes>(upper + x) & has_upper,
                    b = load_raw<Bytes>(lower + x) & has_lower;
        store_raw(to + 2 * x, shuffle<Zip<0>>(a, b));
        store_raw(to + 2 * x + kCopied, shuffle<Zip<1>>(a, b));
      });
    }
  }

  template <bool Clamps>
  __attribute__((noinline)) void interpolate_block(const Affine& m, Block block, u8* out) const {
    struct Taps {
      Vec<i32> offset;
      Floats near[2];  // the weights of the left and upper pixels
    };
    const float low[2] = {min_[0], min_[1]}, high[2] = {max_[0], max_[1]};
    const float row = float(row_bytes()), left = float(begin_[0]), top = float(begin_[1]);
    const auto locate = [&](const Floats(&point)[2]) STN_LAMBDA {
      Taps taps;
      Floats whole[2];
      STN_UNROLL
      for (int a = 0; a < 2; ++a) {
        const Floats x = Clamps ? clamp(point[a], low[a], high[a]) : point[a];
        whole[a] = round_down(x);
        taps.near[a] = 1.f - (x - whole[a]);
      }
      const Floats along = mul_add(whole[0], splat<Floats>(2.f), splat<Floats>(-2 * left));
      taps.offset = to_index(mul_add(whole[1] - top, splat<Floats>(row), along));
      return taps;
    };
    const u8* cells = cells_.data();
    walk(p_, m, block, locate, [&](const Taps& taps, i64 first) STN_LAMBDA {
      const Floats four = gather_four_bytes(cells, lanes_in_memory(taps.offset));
      const Floats tap[4] = {byte_of<0>(four), byte_of<2>(four), byte_of<1>(four),
                             byte_of<3>(four)};
      const Floats weight[2][2] = {{taps.near[0], 1.f - taps.near[0]},
                                   {taps.near[1], 1.f - taps.near[1]}};
      const Floats value = interpolate<kValue, false>(tap, weight, weight, Floats{});
      __builtin_prefetch(out + first + kSide, 1);
      // Adding 2^23 rounds the value to an integer, and puts that integer in the low bits. No clamp
      // is needed, because the value can lie outside [0, 255] only by a rounding error.
      store(out + first, Vec<i32>(value + 0x1p23f));
    });
  }

  const SampleParams& p_;
  float min_[2], max_[2];  // the range to which coordinates are clamped
  i64 begin_[2], end_[2];  // the window's range of pixels
  Scratch<u8> cells_;
};

bool warp_bytes(const SampleParams& p, In images, In source, Out output) {
  if (p.channels != 1 || p.fill != 0 || p.image_size[0] < ByteWindow::kCopied) return false;
  for (i64 n = 0; n < p.source.batch; ++n) {
    if (!ByteWindow::pays(p, load_matrix<float, 2>(p.source, source, n))) return false;
  }
  for_each_block(p, source, [&] {
    return [&, window = ByteWindow(p)](i64 n, const Affine& m, Block block) mutable {
      const u8* image = static_cast<const u8*>(images) + image_of(p, n) * p.image_batch_stride;
      u8* out = static_cast<u8*>(output) + n * p.out_batch_stride;
      window.sample(m, block, image, out);
    };
  });
  return true;
}

}  // namespace

bool sample_affine_images(const SampleParams& p, In image, In source, Out output) {
  const i64 width = p.source.size[0], padding = larger(p.padding[0], p.padding[1]);
  const bool large_enough =
      width >= L && 4 * width >= 3 * ceil_div<i64>(width, L) * L && p.source.size[1] >= 8;
  if (p.source.kind != kAffine || p.source.ndim != 2 || p.source.use_double || !large_enough ||
      (p.channels != 1 && p.channels != 3) || p.image_stride[0] != 1 || p.out_point_stride != 1) {
    return false;
  }
  if (p.taps == 2 && p.dtype == kUInt8 && padding <= kReplicate)
    return warp_bytes(p, image, source, output);
  if (p.taps != 1 || padding != kConstant) return false;
  if (p.dtype == kFloat32)
    return warp_nearest(p, image, source, bit_cast<i32>(float(p.fill)), output);
  return p.dtype == kUInt8 && warp_nearest(p, image, source, u8(p.integer_fill), output);
}

#else

bool sample_affine_images(const SampleParams&, In, In, Out) { return false; }

#endif

}  // namespace stn
