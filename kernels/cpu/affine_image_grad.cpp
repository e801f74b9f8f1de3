#include "cpu/affine_image_grad.h"

#include <atomic>
#include <utility>

#include "cpu/gather.h"
#include "cpu/quads.h"
#include "cpu/stencil.h"

namespace stn {

#if defined(STN_AVX512) || defined(STN_AVX2) || defined(STN_NEON)

namespace {

using V = Floats;
using Affine = Matrix<float, 2>;
constexpr int L = kLanes<float>;
// A block is at most kMaxWidth pixels wide, and has about kBlockCells cells in all its channels
// together. Those cells fit in the L2 cache.
constexpr i64 kMaxWidth = 128, kBlockCells = 12288;
// How many rows ahead the output's gradient and the image's gradient are prefetched.
constexpr i64 kRowsAhead = 10;

// A rectangle of the image's pixels, from `begin` up to but not including `end`.
struct Block {
  i64 begin[2], end[2];
};

// Finds the output points that read a block. It misses none, but may include a few others.
class Readers {
 public:
  static constexpr int kRows = kLanes<double>;
  // One range of output rows or columns in each lane. A range does not include its end.
  struct Ranges {
    Vec<i64> begin, end;
  };

  Readers(const SourceParams& source, const Affine& m, const Block& block) : source_(source) {
    for (int a = 0; a < 2; ++a) {
      // A tiny slope stands in for zero, so that dividing by it needs no special case.
      along_[a] = m.entry[a][0] != 0 ? m.entry[a][0] : 1e-30;
      down_[a] = m.entry[a][1];
      const double x = along_[a] * output_center<float>(source, 0),
                   y = down_[a] * output_center<float>(source, 1);
      // The points' coordinates are computed in float32. `slack` exceeds their rounding error.
      const double slack = 1e-6 * (1 + magnitude(x) + magnitude(y) + magnitude(m.entry[a][2]) +
                                   magnitude(m.shift[a]));
      const double origin = double(m.entry[a][2]) + m.shift[a] - x - y;
      middle_[a] = 0.5 * double(block.begin[a] - 1 + block.end[a]) - origin;
      reach_[a] = 0.5 * double(block.end[a] - block.begin[a] + 1) + slack;
      per_column_[a] = 1 / along_[a];
    }
  }

  // Returns the same range of rows in every lane. A point reads the block if, on both axes,
  // |along * column + down * row - middle| < reach. Eliminating the column from these two
  // conditions leaves a condition on the row.
  Ranges rows() const {
    const double determinant = along_[0] * down_[1] - along_[1] * down_[0];
    const double middle = along_[0] * middle_[1] - along_[1] * middle_[0];
    const double reach = magnitude(along_[0]) * reach_[1] + magnitude(along_[1]) * reach_[0];
    if (determinant == 0) return {Vec<i64>{}, splat<Vec<i64>>(source_.size[1])};
    const Doubles row = splat<Doubles>(middle / determinant);
    const double spread = reach / magnitude(determinant);
    return between(row - spread, row + spread, source_.size[1]);
  }

  // Returns the range of columns in each of kRows rows, starting at row `top`.
  Ranges columns(i64 top) const {
    Doubles low[2], high[2];
    STN_UNROLL
    for (int a = 0; a < 2; ++a) {
      const Doubles middle = middle_[a] - down_[a] * (lane_numbers<Doubles>() + double(top));
      const Doubles first = (middle - reach_[a]) * per_column_[a],
                    second = (middle + reach_[a]) * per_column_[a];
      low[a] = smaller(first, second), high[a] = larger(first, second);
    }
    return between(larger(low[0], low[1]), smaller(high[0], high[1]), source_.size[0]);
  }

 private:
  // Returns the integers in (low, high] that are also in [0, count).
  static Ranges between(Doubles low, Doubles high, i64 count) {
    const auto next = [&](Doubles x) STN_LAMBDA {
      return to_index(clamp(round_down(x) + 1.0, 0.0, double(count)));
    };
    return {next(low), next(high)};
  }

  const SourceParams& source_;
  double along_[2], down_[2], middle_[2], reach_[2], per_column_[2];
};

// Computes the gradient of one block at a time. Each thread has its own instance.
//
// Cell (x, y) belongs to the square whose upper left pixel is (x, y), counted from the block's
// corner. A block of w x h pixels needs the cells from (-1, -1) to (w - 1, h - 1). They are
// surrounded by a ring of unused cells, which receive the points that don't read the block.
template <int Channels>
class BlockGradient {
 public:
  // `width` and `height` are those of the largest block, and `width` is a multiple of L.
  BlockGradient(const SampleParams& p, i64 width, i64 height)
      : p_(p), row_(kIndent + width), plane_((height + 3) * row_ + 4), cells_(Channels * plane_) {
    memset(cells_.data(), 0, Channels * plane_ * sizeof(Quad));
  }

  // Adds the output's gradient, which starts at `grads`, to the block's cells.
  //
  // The points are first queued without gaps, and then processed in separate short loops. A single
  // loop would be limited by the latency of its long chain of dependent instructions.
  __attribute__((noinline)) void scatter(const Affine m, const Block& block, const float* grads) {
    const Readers readers(p_.source, m, block);
    const Readers::Ranges rows = readers.rows();
    const i64 width = p_.source.size[0], points = width * p_.source.size[1];
    const i64 step = p_.out_point_stride, stride = p_.out_channel_stride;
    const V across = lane_numbers<V>() - output_center<float>(p_.source, 0);
    const float center_y = output_center<float>(p_.source, 1);
    i64 queued = 0;
    for (i64 top = rows.begin[0], bottom = rows.end[0]; top < bottom; top += Readers::kRows) {
      const Readers::Ranges columns = readers.columns(top);
      const i64 *begin = lanes_in_memory(columns.begin), *end = lanes_in_memory(columns.end);
      for (i64 y = top; y < smaller(top + Readers::kRows, bottom); ++y) {
        const V down = splat<V>(float(y) - center_y);
        for (i64 x = begin[y - top], stop = end[y - top]; x < stop; x += L) {
          V point[2];
          m.affine({across + float(x), down}, point);
          store(point_[0] + queued, point[0]), store(point_[1] + queued, point[1]);
          const i64 first = y * width + x;
          for_each_constant<Channels>([&](auto c) STN_LAMBDA {
            const float* from = grads + c * stride + first * step;
            __builtin_prefetch(from + kRowsAhead * width * step);
            store(grad_[c] + queued, load_strided<float>(from, step, points - first));
          });
          queued += smaller<i64>(stop - x, L);
          if (queued > kQueue - L) add_queue(block, std::exchange(queued, 0));
        }
      }
    }
    add_queue(block, queued);
  }

  // Writes the block's pixels to `image`, and returns whether they are finite. Also clears the
  // cells, including the ring's right and lower sides, because the next block may be larger.
  __attribute__((noinline)) bool collect(const Block& block, float* image) {
    const i64 width = block.end[0] - block.begin[0], height = block.end[1] - block.begin[1];
    const i64 step = p_.image_stride[0], down = p_.image_stride[1], row = row_;
    V total{};
    for (int c = 0; c < Channels; ++c) {
      Quad* cells = cells_.data() + c * plane_ + row + kIndent;
      float* to = image + c * p_.image_channel_stride + block.begin[0] * step;
      V from_above[kMaxWidth / L];
      for (i64 y = -1; y < height; ++y, cells += row) {
        // Index 0 stands for the squares' upper pixels, and index 1 for their lower pixels.
        V from_left[2] = {splat<V>(cells[-1][1]), splat<V>(cells[-1][3])}, sum[2];
        cells[-1] = Quad{};
        for (i64 i = 0; i * L < width; ++i) {
          V* const at = reinterpret_cast<V*>(cells + i * L);
          const V left[2] = {shuffle<Evens>(at[0], at[1]), shuffle<Evens>(at[2], at[3])};
          const V right[2] = {shuffle<Odds>(at[0], at[1]), shuffle<Odds>(at[2], at[3])};
          at[0] = at[1] = at[2] = at[3] = V{};
          for_each_constant<2>([&](auto k) STN_LAMBDA {
            const V next = shuffle<EverySecond<k>>(right[0], right[1]);
            sum[k] = shuffle<EverySecond<k>>(left[0], left[1]) + shuffle<Delay>(from_left[k], next);
            from_left[k] = next;
          });
          if (y >= 0) {
            float* pixels = to + (block.begin[1] + y) * down + i * L * step;
            __builtin_prefetch(pixels + kRowsAhead * down, 1);
            sum[0] += from_above[i];
            total += sum[0];
            store_strided(pixels, step, sum[0], width - i * L);
          }
          from_above[i] = sum[1];
        }
        cells[width] = Quad{};
      }
      memset(cells - kIndent, 0, (row + 1) * sizeof(Quad));
    }
    return !any_nan(total - total);
  }

 private:
  static constexpr i64 kQueue = 256;
  static constexpr i64 kIndent = 4;  // the index of cell 0 in its row, which keeps it aligned
  using Evens = EverySecond<0>;
  using Odds = EverySecond<1>;
  // A shuffle pattern that takes the last lane of one vector, followed by the lanes of the next.
  struct Delay {
    static constexpr int from(int i, int n) { return n - 1 + i; }
  };

  // Adds the first `count` points of the queue to their cells.
  __attribute__((noinline)) void add_queue(const Block& block, i64 count) {
    const float low[2] = {float(block.begin[0] - 2), float(block.begin[1] - 2)};
    const float high[2] = {float(block.end[0]), float(block.end[1])}, row = float(row_);
    const i64 runs = ceil_div<i64>(count, L), plane = plane_ * sizeof(Quad);
    store(point_[0] + count, splat<V>(-2.f));  // The last run's spare lanes go to the ring.
    Vec<i32> offsets[kQueue / L];
    V amounts[kQueue / L][Channels][4];
    for (i64 r = 0; r < runs; ++r) {
      V cell[2], near[2];
      STN_UNROLL
      for (int a = 0; a < 2; ++a) {
        const V point = load<float>(point_[a] + r * L), whole = round_down(point);
        near[a] = 1.f - (point - whole);
        cell[a] = clamp(whole, low[a], high[a]) - low[a];
      }
      offsets[r] = to_index(mul_add(cell[1], splat<V>(row), cell[0])) * i32(sizeof(Quad));
      const V far[2] = {1.f - near[0], 1.f - near[1]};
      for_each_constant<Channels>([&](auto c) STN_LAMBDA {
        const V g = load<float>(grad_[c] + r * L), upper = g * near[1], lower = g * far[1];
        V amount[4] = {upper * near[0], upper * far[0], lower * near[0], lower * far[0]};
        transpose_quads(amount);
        STN_UNROLL
        for (int k = 0; k < 4; ++k) amounts[r][c][k] = amount[k];
      });
    }
    char* const corner = reinterpret_cast<char*>(cells_.data() + kIndent - 2);
    for (i64 r = 0; r < runs; ++r) {
      const i32* offset = lanes_in_memory(offsets[r]);
      const Quad* amount = reinterpret_cast<const Quad*>(amounts[r]);
      STN_UNROLL
      for (int i = 0; i < L; ++i) {
        const u32 cell = offset[i % kQuads * 4 + i / kQuads];  // the lane that became quad i
        STN_UNROLL
        for (int c = 0; c < Channels; ++c)
          *reinterpret_cast<Quad*>(corner + c * plane + cell) += amount[c * L + i];
      }
    }
  }

  const SampleParams& p_;
  i64 row_, plane_;  // the number of cells in a row, and in one channel
  Scratch<Quad> cells_;
  // The queue. It holds the points' coordinates in the image, and the output's gradient there.
  alignas(64) float point_[2][kQueue + L] = {}, grad_[Channels][kQueue + L] = {};
};

template <int Channels>
bool backward(const SampleParams& p, In grad, In theta, Out image_grad) {
  const i64 width = ceil_div(p.image_size[0], ceil_div(p.image_size[0], kMaxWidth) * L) * L;
  const i64 across = ceil_div(p.image_size[0], width), rows = p.image_size[1];
  const i64 bands = ceil_div(rows, kBlockCells / (Channels * width)), blocks = bands * across;
  std::atomic<bool> finite{true};
  parallel_for(p.batch * blocks, threads_for(2 * sampling_cycles(p)), [&](i64 begin, i64 end) {
    BlockGradient<Channels> worker(p, width, ceil_div(rows, bands));
    for (i64 task = begin; task < end; ++task) {
      const i64 n = task / blocks, band = task % blocks / across, left = task % across * width;
      const Block block{
          {left, part_start(rows, bands, band)},
          {smaller(left + width, p.image_size[0]), part_start(rows, bands, band + 1)}};
      const Affine m = load_matrix<float, 2>(p.source, theta, p.source.batch == 1 ? 0 : n);
      float* image = static_cast<float*>(image_grad) + n * Channels * image_pixels(p);
      if (is_finite(m))
        worker.scatter(m, block, static_cast<const float*>(grad) + n * p.out_batch_stride);
      if (!worker.collect(block, image) || !is_finite(m)) finite = false;
    }
  });
  return finite;
}

bool applies(const SampleParams& p) {
  const SourceParams& source = p.source;
  const bool plain = source.kind == kAffine && source.ndim == 2 && p.taps == 2 &&
                     p.dtype == kFloat32 && !source.use_double && p.padding[0] == kConstant &&
                     p.padding[1] == kConstant;
  const bool own_images = !p.index && p.image_batch == p.batch;
  // Summing the cells costs time for every pixel and every row, however few points there are. And
  // with a singular matrix, every block examines every row of the output.
  const bool pays = 4 * source.size[0] * source.size[1] >= 3 * image_pixels(p) &&
                    smaller(p.image_size[0], p.image_size[1]) >= 16 && source.size[1] <= 1 << 14;
  return plain && own_images && pays && (p.channels == 1 || p.channels == 3);
}

}  // namespace

bool affine_image_grad(const SampleParams& p, In grad, In theta, Out image_grad) {
  return applies(p) && (p.channels == 1 ? backward<1> : backward<3>)(p, grad, theta, image_grad);
}

#else

bool affine_image_grad(const SampleParams&, In, In, Out) { return false; }

#endif

}  // namespace stn
