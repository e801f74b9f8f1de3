// Pooling with one channel in each vector lane. The forward pass loops over the pixels of the
// output, and the backward pass loops over the pixels of the input's gradient. Each iteration reads
// all the values that contribute to its pixel, so no element is written twice.
#include "cpu/pool.h"

namespace stn::channels {
namespace {

// One pixel of the result, and the range of pixels that it reads along each axis. In a forward
// pass, the result is the output. In a backward pass, it is the input's gradient.
struct Pixel {
  i64 at[3];
  // The pixel's flat index within its image.
  i64 position;
  Span<i64> span[3];
  // Two offsets, in elements. `source` is the start of the image that is read, and `target` is this
  // pixel's place in the result.
  i64 source, target;
  // The flat pixel index of the start of the first row that is read.
  i64 row;
  // For each axis, the difference in flat pixel index between consecutive pixels that are read.
  i64 step[3];
};

// Calls visit(position, x, y, z), in memory order, for each pixel that is read to compute `pixel`.
// `position` is the flat index of the pixel that is read, within its image. x, y and z are its
// coordinates, but they are correct only if there is no dilation.
template <class F>
STN_INLINE void for_each_member(const Pixel& pixel, F visit) {
  const Span<i64> xs = pixel.span[0], ys = pixel.span[1], zs = pixel.span[2];
  i64 slice = pixel.row + xs.first;
  for (i64 k = 0; k < zs.count; ++k, slice += pixel.step[2]) {
    for (i64 j = 0, row = slice; j < ys.count; ++j, row += pixel.step[1]) {
      for (i64 i = 0, at = row; i < xs.count; ++i, at += pixel.step[0]) {
        visit(at, xs.first + i, ys.first + j, zs.first + k);
      }
    }
  }
}

// Up to N vectors of consecutive channels. They are processed together, so that they share the
// overhead of looping over a pooling window.
template <class R, int N>
struct Group {
  static constexpr int kVectors = N;
  i64 first, total;

  // Calls body(v, channel, count) for each vector v. The vector holds `count` channels, starting at
  // `channel`.
  template <class F>
  STN_INLINE void each(F body) const {
    STN_UNROLL
    for (int v = 0; v < N; ++v) body(v, first + v * kLanes<R>, N == 1 ? total : kLanes<R>);
  }
};

// Calls shared_body(pixel, group) in parallel, for every pixel and every group of channels of the
// result. The result is the output in a forward pass, or the input's gradient in a backward pass.
template <class R, class F>
void walk(const PoolParams& p, const PoolDirection& d, F shared_body) {
  constexpr int L = kLanes<R>;
  const i64 plane = d.to[0] * d.to[1] * d.to[2];
  parallel_for(p.planes * plane, pool_threads(p), [&](i64 begin, i64 end) {
    const F body = shared_body;
    const i64 C = p.channels;
    RowCursor row(d, begin / d.to[0]);
    for (i64 next = begin, x = begin % d.to[0]; next < end; row.advance(d), x = 0) {
      Pixel pixel{{x, row.y, row.z},
                  next - row.plane * plane,
                  {{}, d.y[row.y], d.z[row.z]},
                  row.plane * d.from_plane() * C,
                  0,
                  0,
                  {}};
      pixel.row = (pixel.span[2].first * d.from[1] + pixel.span[1].first) * d.from[0];
      // Limit the dilation (`d.step`) to the input's size, so that multiplying it by `size` cannot
      // overflow. This is safe: with a larger dilation, a pooling window covers at most one input
      // element along this axis, so the step is never used.
      for (i64 a = 0, size = 1; a < 3; size *= d.from[a++])
        pixel.step[a] = smaller(d.step[a], d.from[a]) * size;
      for (; x < d.to[0] && next < end; ++x, ++next, ++pixel.position) {
        pixel.at[0] = x;
        pixel.span[0] = d.x[x];
        pixel.target = next * C;
        i64 c = 0;
        for (; c + 4 * L <= C; c += 4 * L) body(pixel, Group<R, 4>{c, 0});
        for (; c < C; c += L) body(pixel, Group<R, 1>{c, C - c});
      }
    }
  });
}

// Calls body(Tag<T>{}, R{}), where R is the type to compute in. R is normally Compute<T>, but it is
// a 64-bit type if the image is large enough to need 64-bit pixel indices. The reason is that a
// vector of values and a vector of their indices must have the same number of lanes.
template <class T, class F>
STN_INLINE void with_lanes(const PoolParams& p, Tag<T> tag, F body) {
  using Wide = std::conditional_t<std::is_integral_v<T>, i64, double>;
  if (has_huge_planes(p))
    body(tag, Wide{});
  else
    body(tag, Compute<T>{});
}

template <class T, class R>
void find_maxima(const PoolParams& p, const T* input, T* output, Indices argmax) {
  using I = Index<R>;
  const PoolDirection d(p, Spans::kWindows);
  walk<R>(p, d, [=, C = p.channels](const Pixel& pixel, auto group) STN_LAMBDA {
    const auto& [xs, ys, zs] = pixel.span;
    const bool empty = xs.count == 0 || ys.count == 0 || zs.count == 0;
    const I start = empty ? -1 : I(pixel.row + xs.first);
    Vec<R> best[group.kVectors];
    Vec<I> where[group.kVectors];
    group.each([&](int v, i64, i64) STN_LAMBDA {
      best[v] = splat<Vec<R>>(lowest<T, R>());
      where[v] = splat<Vec<I>>(start);
    });
    for_each_member(pixel, [&](i64 position, i64, i64, i64) STN_LAMBDA {
      group.each([&](int v, i64 c, i64 count) STN_LAMBDA {
        const Vec<R> value = load<R>(input + pixel.source + position * C + c, count);
        const auto take = replaces_maximum(value, best[v]);
        best[v] = take ? value : best[v];
        where[v] = take ? splat<Vec<I>>(I(position)) : where[v];
      });
    });
    group.each([&](int v, i64 c, i64 count) STN_LAMBDA {
      store(output + pixel.target + c, best[v], count);
      if (argmax.bytes) argmax.put(pixel.target + c, where[v], count);
    });
  });
}

// Computes each pixel of `output` as finish(pixel, sum). `sum` adds up term(pixel, offset, count,
// x, y, z) over all the pixels (x, y, z) that this output pixel reads. Each call of `term` handles
// `count` channels, which start at element `offset` of the tensor that is read.
template <class R, class T, class Term, class Finish>
void sum_members(const PoolParams& p, const PoolDirection& d, T* output, Term term, Finish finish) {
  walk<R>(p, d, [=, C = p.channels](const Pixel& pixel, auto group) STN_LAMBDA {
    Vec<R> sum[group.kVectors] = {};
    for_each_member(pixel, [&](i64 position, i64 x, i64 y, i64 z) STN_LAMBDA {
      group.each([&](int v, i64 c, i64 count) STN_LAMBDA {
        sum[v] = wrapping_add(sum[v], term(pixel, pixel.source + position * C + c, count, x, y, z));
      });
    });
    group.each([&](int v, i64 c, i64 count)
                   STN_LAMBDA { store(output + pixel.target + c, finish(pixel, sum[v]), count); });
  });
}

constexpr auto kKeepSum = [](const Pixel&, auto sum) STN_LAMBDA { return sum; };

template <class R>
STN_INLINE R divisor_at(const PoolDirection& d, i64 x, i64 y, i64 z) {
  return R(d.x.divisor(x) * d.y.divisor(y) * d.z.divisor(z));
}

}  // namespace

void max_pool(const PoolParams& p, In input, Out output, Out indices) {
  with_any_dtype(p.dtype, [&](auto type) {
    with_lanes(p, type, [&](auto tag, auto real) {
      using T = typename decltype(tag)::type;
      find_maxima<T, decltype(real)>(p, static_cast<const T*>(input), static_cast<T*>(output),
                                     Indices(p, indices));
    });
  });
}

void max_pool_grad(const PoolParams& p, In grad, In indices, Out input_grad) {
  const PoolDirection d(p, Spans::kCoveringOutputs);
  with_float(p.dtype, [&](auto type) {
    with_lanes(p, type, [&](auto tag, auto real) {
      using T = typename decltype(tag)::type;
      using R = decltype(real);
      const auto term = [=, argmax = Indices(p, indices)](const Pixel& pixel, i64 at, i64 count,
                                                          auto...) STN_LAMBDA {
        const Vec<R> g = load<R>(static_cast<const T*>(grad) + at, count);
        return argmax.template get<Index<R>>(at, count) == Index<R>(pixel.position) ? g : Vec<R>{};
      };
      sum_members<R>(p, d, static_cast<T*>(input_grad), term, kKeepSum);
    });
  });
}

void avg_pool(const PoolParams& p, In input, Out output) {
  const PoolDirection d(p, Spans::kWindows);
  with_averageable(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    using R = Compute<T>;
    const auto term = [=](const Pixel&, i64 at, i64 count, auto...)
                          STN_LAMBDA { return load<R>(static_cast<const T*>(input) + at, count); };
    const auto divide = [&](const Pixel& pixel, Vec<R> sum) STN_LAMBDA {
      return quotient(sum, splat<Vec<R>>(divisor_at<R>(d, pixel.at[0], pixel.at[1], pixel.at[2])));
    };
    sum_members<R>(p, d, static_cast<T*>(output), term, divide);
  });
}

void avg_pool_grad(const PoolParams& p, In grad, Out input_grad) {
  const PoolDirection d(p, Spans::kCoveringOutputs);
  with_float(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    using R = Compute<T>;
    const auto term = [=, &d](const Pixel&, i64 at, i64 count, i64 x, i64 y, i64 z) STN_LAMBDA {
      return load<R>(static_cast<const T*>(grad) + at, count) * (1 / divisor_at<R>(d, x, y, z));
    };
    sum_members<R>(p, d, static_cast<T*>(input_grad), term, kKeepSum);
  });
}

}  // namespace stn::channels
