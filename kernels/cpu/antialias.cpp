// The CPU kernels of anti-aliased sampling. The mipmap and its gradient are computed here, one row
// at a time. The other kernels loop over the per-point functions in common/mipmap.h.
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/threads.h"
#include "cpu/tiles.h"
#include "cpu/uniform_blend.h"

#include "common/mipmap.h"

namespace stn {
namespace {

template <class F>
void with_types(const MipParams& p, F body) {
  with_precision_and_rank(p.dtype == kFloat64, p.ndim, body);
}

// Calls visit(n, point) in parallel, for every point of every batch item n of the output. `cycles`
// is the estimated cost of one call.
template <class F>
void for_each_point(const MipParams& p, double cycles, F visit) {
  const i64 points = points_of(p);
  parallel_for(p.batch * points, threads_for(cycles * p.batch * points), [&](i64 begin, i64 end) {
    for (i64 n = begin / points, point = begin % points; begin < end; ++begin) {
      visit(n, point);
      if (++point == points) point = 0, ++n;
    }
  });
}

// Calls visit(n) for every batch item. A large batch is divided among the threads. For a small
// batch, the calls are made one after another, so that each call can use all threads itself.
template <class F>
void for_each_item(const MipParams& p, F visit) {
  const int threads = threads_for(10.0 * p.batch * p.channels * points_of(p));
  parallel_for(p.batch, p.batch >= 2 * threads ? threads : 1, [&](i64 begin, i64 end) {
    for (i64 n = begin; n < end; ++n) visit(n);
  });
}

template <int D>
i64 depth_of(const Level<D>& level) {
  return D == 3 ? level.size[D - 1] : 1;
}

// Corrects the first and last averages of a downsampled row whose input width is odd. The caller
// divided every sum by 3, but the first and last sums have only 2 pixels. If the input width is 1,
// the only sum has 1 pixel.
template <class R>
void rescale_ends(R* row, i64 count, i64 fine_width) {
  if (fine_width % 2 == 0) return;
  row[0] *= count == 1 ? R(3) : R(1.5);
  if (count > 1) row[count - 1] *= R(1.5);
}

// Computes row y of slice z of the next coarser mipmap level, by averaging pixels of level `fine`.
// The temporary buffer `sums` must have room for one row of `fine` plus two SIMD vectors. The
// element before it, sums[-1], must be 0.
template <class R, int D>
void halve_row(const Level<D>& fine, const R* from, i64 y, i64 z, R* sums, R* to) {
  using V = Vec<R>;
  constexpr int L = kLanes<R>;
  const i64 width = fine.size[0], count = (width + 1) / 2;
  const PixelRange rows = children(y, fine.size[1]), slices = children(z, depth_of(fine));
  for_each_vector<L>(width, [&](i64 x, i64 lanes) STN_LAMBDA {
    V sum{};
    for (int k = 0; k < slices.count; ++k) {
      const R* at = from + ((slices.first + k) * fine.size[1] + rows.first) * width + x;
      for (int j = 0; j < rows.count; ++j) {
        // Prefetch a later row explicitly, because hardware prefetchers do not follow reads that
        // alternate between rows.
        __builtin_prefetch(at + (j + 4) * width);
        sum += load<R>(at + j * width, lanes);
      }
    }
    store(sums + x, sum);
  });
  store(sums + width, V{});
  const R weight = 1 / R(rows.count * slices.count * (2 + width % 2));
  const auto evens = [](const R* at) STN_LAMBDA {
    return shuffle<EverySecond<0>>(load<R>(at), load<R>(at + L));
  };
  for_each_vector<L>(count, [&](i64 j, i64 lanes) STN_LAMBDA {
    V sum = evens(sums + 2 * j) + evens(sums + 2 * j + 1);
    if (width % 2) sum += evens(sums + 2 * j - 1);
    store(to + j, sum * weight, lanes);
  });
  rescale_ends(to, count, width);
}

// The backward pass of halve_row. Reads the gradient of the next coarser mipmap level (`from`), and
// computes the gradient of level `fine` for row y of slice z. `direct_grad` is the gradient from
// the points that sampled level `fine` itself. If it is not null, it is added to the result.
template <class R, int D>
void halve_row_grad(const Level<D>& fine, const R* from, const R* direct_grad, i64 y, i64 z,
                    R* sums, R* to) {
  using V = Vec<R>;
  constexpr int L = kLanes<R>;
  const i64 width = fine.size[0], count = (width + 1) / 2, height = (fine.size[1] + 1) / 2;
  const PixelRange rows = parents(y, fine.size[1]), slices = parents(z, depth_of(fine));
  memset(sums, 0, (count + L + 1) * sizeof(R));
  for (i64 k = slices.first; k < slices.first + slices.count; ++k) {
    for (i64 j = rows.first; j < rows.first + rows.count; ++j) {
      const R weight = 1 / R(children(j, fine.size[1]).count * children(k, depth_of(fine)).count *
                             (2 + width % 2));
      for_each_vector<L>(count, [&](i64 x, i64 lanes) STN_LAMBDA {
        store(sums + x,
              load<R>(sums + x) + load<R>(from + (k * height + j) * count + x, lanes) * weight);
      });
    }
  }
  rescale_ends(sums, count, width);
  for (i64 x = 0; x < width; x += 2 * L) {
    const V even = load<R>(sums + x / 2), odd = width % 2 ? even + load<R>(sums + x / 2 + 1) : even;
    for_each_constant<2>([&](auto half) STN_LAMBDA {
      const i64 at = x + half * L;
      if (at >= width) return;
      const V before = direct_grad ? load<R>(direct_grad + at, width - at) : V{};
      store(to + at, before + shuffle<Zip<half>>(even, odd), width - at);
    });
  }
}

// Calls row(plane, y, z, sums, offset) in parallel, for each row of one mipmap level in every plane
// (one channel of one image). `sums` is a temporary buffer, and `offset` is the row's start within
// the level.
template <class R, int D, class F>
void for_each_row(const MipParams& p, const Level<D>& level, F row) {
  const i64 height = level.size[1], rows = height * depth_of(level),
            planes = p.image_batch * p.channels;
  parallel_for(planes * rows, threads_for(planes * (level.pixels() + 40.0 * rows)),
               [&](i64 begin, i64 end) {
                 const i64 buffer_size = 2 * level.size[0] + 4 * kLanes<R> + 2;
                 const Scratch<R> sums(buffer_size);
                 memset(sums.data(), 0, buffer_size * sizeof(R));
                 for (i64 task = begin; task < end; ++task) {
                   const i64 index = task % rows;
                   row(task / rows, index % height, index / height, sums.data() + kLanes<R>,
                       index * level.size[0]);
                 }
               });
}

}  // namespace

void mipmap(const MipParams& p, In image, Out result) {
  with_types(p, [&](auto real, auto d) {
    using R = decltype(real);
    for (int depth = 0; depth < p.levels; ++depth) {
      const Level<d> fine(p, depth), coarse(p, depth + 1);
      for_each_row<R>(p, coarse, [&](i64 plane, i64 y, i64 z, R* sums, i64 at) {
        R* levels = (R*)result + plane * p.mipmap_length;
        const R* from = depth ? levels + fine.offset : (const R*)image + plane * fine.pixels();
        halve_row(fine, from, y, z, sums, levels + coarse.offset + at);
      });
    }
  });
}

void mipmap_grad(const MipParams& p, In grad, Out image_grad) {
  with_types(p, [&](auto real, auto d) {
    using R = decltype(real);
    const Scratch<R> totals(p.image_batch * p.channels * p.mipmap_length);
    for (int depth = int(p.levels) - 1; depth >= 0; --depth) {
      const Level<d> fine(p, depth), coarse(p, depth + 1);
      for_each_row<R>(p, fine, [&](i64 plane, i64 y, i64 z, R* sums, i64 at) {
        const R* given = (const R*)grad + plane * p.mipmap_length;
        R* levels = totals.data() + plane * p.mipmap_length;
        R* to = depth ? levels + fine.offset : (R*)image_grad + plane * fine.pixels();
        halve_row_grad(fine, (depth + 1 == p.levels ? given : levels) + coarse.offset,
                       depth ? given + fine.offset + at : nullptr, y, z, sums, to + at);
      });
    }
  });
}

void footprint(const MipParams& p, In grid, Out footprints) {
  with_types(p, [&](auto real, auto d) {
    using R = decltype(real);
    for_each_point(p, 60, [&](i64 n, i64 point) {
      footprint_at<R, d>(p, n, point, (const R*)grid, (R*)footprints);
    });
  });
}

void footprint_grad(const MipParams& p, In grad, In grid, Out grid_grad) {
  with_types(p, [&](auto real, auto d) {
    using R = decltype(real);
    for_each_point(p, 300, [&](i64 n, i64 point) {
      footprint_grad_at<R, d>(p, n, point, (const R*)grad, (const R*)grid, (R*)grid_grad);
    });
  });
}

void mip_blend(const MipParams& p, In plain, In mipmap, In grid, In footprints, Out output) {
  with_types(p, [&](auto real, auto d) {
    using R = decltype(real);
    if (has_uniform_footprint(p)) {
      return for_each_item(p, [&](i64 n) {
        UniformBlend<R, d>(p, n, plain, mipmap, grid, footprints).blend(output);
      });
    }
    for_each_point(p, 100 + 30.0 * p.channels, [&](i64 n, i64 point) {
      blend_at<R, d>(p, n, point, (const R*)plain, (const R*)mipmap, (const R*)grid,
                     (const R*)footprints, (R*)output);
    });
  });
}

void mip_blend_grads(const MipParams& p, In grad, In plain, In mipmap, In grid, In footprints,
                     Out plain_grad, Out grid_grad, Out footprint_grad) {
  with_types(p, [&](auto real, auto d) {
    using R = decltype(real);
    if (has_uniform_footprint(p)) {
      return for_each_item(p, [&](i64 n) {
        UniformBlend<R, d>(p, n, plain, mipmap, grid, footprints)
            .differentiate(grad, plain_grad, grid_grad, footprint_grad);
      });
    }
    for_each_point(p, 100 + 90.0 * p.channels, [&](i64 n, i64 point) {
      blend_grad_at<R, d>(p, n, point, (const R*)grad, (const R*)plain, (const R*)mipmap,
                          (const R*)grid, (const R*)footprints, (R*)plain_grad, (R*)grid_grad,
                          (R*)footprint_grad);
    });
  });
}

// Computes the mipmap's gradient. To avoid conflicting writes, threads work on different images. If
// there are too few images, the channels of each image are divided among the threads too.
void mip_scatter(const MipParams& p, In grad, In grid, In footprints, Out mipmap_grad) {
  with_types(p, [&](auto real, auto d) {
    using R = decltype(real);
    R* sums = (R*)mipmap_grad;
    const i64 points = points_of(p), readers = p.batch / p.image_batch;
    const int threads = threads_for(100.0 * p.batch * points);
    const i64 parts = parts_per_item(p.image_batch, threads, p.channels);
    parallel_for(p.image_batch * parts, threads, [&](i64 begin, i64 end) {
      for (i64 task = begin; task < end; ++task) {
        const i64 image = task / parts, first = part_start(p.channels, parts, task % parts),
                  last = part_start(p.channels, parts, task % parts + 1);
        memset(sums + plane_of(p, image, first), 0, (last - first) * p.mipmap_length * sizeof(R));
        for (i64 n = image; n < image + readers; ++n) {
          for (i64 point = 0; point < points; ++point) {
            scatter_at<R, d>(p, n, point, first, last, (const R*)grad, (const R*)grid,
                             (const R*)footprints,
                             [&](i64 at, R amount) STN_LAMBDA { sums[at] += amount; });
          }
        }
      }
    });
  });
}

}  // namespace stn
