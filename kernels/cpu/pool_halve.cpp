// Pooling with 2x2 windows and stride 2. Each input pixel belongs to at most one window, so the
// backward pass stores gradients without accumulating them. A 1D window is treated as a 2x2 window
// whose two rows are the same row.
#include "cpu/pool.h"

namespace stn::halve {
namespace {

// The locations of the outputs that fill one SIMD vector, and of their 2x2 input windows.
template <class R, bool Planar>
struct Block {
  using V = Vec<R>;
  static constexpr int L = kLanes<R>;

  i64 in, out;        // element offsets of the first window and of the first output
  i64 down, right;    // element offsets from a pixel to its lower and right neighbors
  i64 count;          // the number of outputs
  IndexVec<R> first;  // the flat pixel index of each window's top left corner
  Index<R> below;     // the step in the pixel index from one row to the next

  STN_INLINE IndexVec<R> position(int k) const { return first + (k & 1) + (k >> 1) * below; }

  template <class T>
  STN_INLINE void read(const T* input, V (&corner)[4]) const {
    STN_UNROLL
    for (int k = 0; k < 4; k += 2) {
      const T* from = input + in + k / 2 * down;
      if constexpr (Planar) {
        const V low = load<R>(from, 2 * count), high = load<R>(from + L, 2 * count - L);
        corner[k] = shuffle<EverySecond<0>>(low, high);
        corner[k + 1] = shuffle<EverySecond<1>>(low, high);
      } else {
        corner[k] = load<R>(from, count);
        corner[k + 1] = load<R>(from + right, count);
      }
    }
  }

  template <class T>
  STN_INLINE void write(T* input_grad, const V (&corner)[4]) const {
    STN_UNROLL
    for (int k = 0; k < 4; k += 2) {
      T* to = input_grad + in + k / 2 * down;
      if constexpr (Planar) {
        store(to, shuffle<Zip<0>>(corner[k], corner[k + 1]), 2 * count);
        store(to + L, shuffle<Zip<1>>(corner[k], corner[k + 1]), 2 * count - L);
      } else {
        store(to, corner[k], count);
        store(to + right, corner[k + 1], count);
      }
    }
  }
};

// Splits the outputs into Blocks of one SIMD vector each, and calls shared_body(block) on them in
// parallel. If the input's height is odd, no pooling window covers its last row, so this function
// zeroes that row in `input_grad`. It does the same for the last column if the width is odd. If
// `input_grad` is null, nothing is zeroed.
template <class T, bool Planar, class F>
void walk(const PoolParams& p, T* input_grad, F shared_body) {
  using R = Compute<T>;
  using I = Index<R>;
  constexpr int L = kLanes<R>;
  parallel_for(p.planes * p.axis[1].out, pool_threads(p), [&](i64 begin, i64 end) {
    const F body = shared_body;  // a local copy, which the compiler can keep in registers
    const i64 C = Planar ? 1 : p.channels, width = p.axis[0].in, height = p.axis[1].in;
    const i64 columns = p.axis[0].out, rows = p.axis[1].out, length = width * C;
    const i64 below = height > 1 ? width : 0, down = below * C,
              odd_row = height > 1 ? height % 2 : 0;
    i64 y = begin % rows, in = (begin / rows * height + 2 * y) * length;
    for (i64 row = begin; row < end; ++row, in += length + down) {
      const auto visit = [&](i64 x, i64 c, i64 count) STN_LAMBDA {
        const auto first =
            (Planar ? 2 * lane_numbers<Vec<I>>() : Vec<I>{}) + I(2 * (y * width + x));
        body(Block<R, Planar>{in + 2 * x * C + c, (row * columns + x) * C + c, down, C, count,
                              first, I(below)});
      };
      if constexpr (Planar) {
        for_each_vector<L>(columns, [&](i64 x, i64 count) STN_LAMBDA { visit(x, 0, count); });
      } else {
        for (i64 x = 0; x < columns; ++x) {
          for_each_vector<L>(C, [&](i64 c, i64 count) STN_LAMBDA { visit(x, c, count); });
        }
      }
      if (input_grad && width % 2) {
        memset(input_grad + in + length - C, 0, C * sizeof(T));
        memset(input_grad + in + down + length - C, 0, C * sizeof(T));
      }
      if (++y == rows) {
        y = 0;
        if (input_grad && odd_row) memset(input_grad + in + 2 * down, 0, down * sizeof(T));
        in += odd_row * down;
      }
    }
  });
}

// Calls body(Tag<T>{}, block) for every Block (one SIMD vector of outputs). T is the element type.
template <class F>
void for_each_block(const PoolParams& p, Out input_grad, F body) {
  with_float(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto typed = [=](const auto& block) STN_LAMBDA { body(tag, block); };
    if (p.channels == 1)
      walk<T, true>(p, static_cast<T*>(input_grad), typed);
    else
      walk<T, false>(p, static_cast<T*>(input_grad), typed);
  });
}

int window_size(const PoolParams& p) { return p.axis[1].in > 1 ? 4 : 2; }
double divisor(const PoolParams& p) { return p.divisor ? double(p.divisor) : window_size(p); }

}  // namespace

void max_pool(const PoolParams& p, In input, Out output, Out indices) {
  const auto run = [&](auto indexed) {
    for_each_block(p, nullptr,
                   [=, argmax = Indices(p, indices)](auto tag, const auto& block) STN_LAMBDA {
                     using T = typename decltype(tag)::type;
                     Vec<Compute<T>> corner[4];
                     block.read(static_cast<const T*>(input), corner);
                     auto best = corner[0];
                     auto where = block.position(0);
                     STN_UNROLL
                     for (int k = 1; k < 4; ++k) {
                       const auto take = replaces_maximum(corner[k], best);
                       best = take ? corner[k] : best;
                       where = take ? block.position(k) : where;
                     }
                     store(static_cast<T*>(output) + block.out, best, block.count);
                     if constexpr (decltype(indexed)::value)
                       argmax.put(block.out, where, block.count);
                   });
  };
  if (p.index_bytes)
    run(std::true_type{});
  else
    run(std::false_type{});
}

void max_pool_grad(const PoolParams& p, In grad, In indices, Out input_grad) {
  for_each_block(p, input_grad,
                 [=, argmax = Indices(p, indices)](auto tag, const auto& block) STN_LAMBDA {
                   using T = typename decltype(tag)::type;
                   using R = Compute<T>;
                   const Vec<R> g = load<R>(static_cast<const T*>(grad) + block.out, block.count);
                   const auto where = argmax.template get<Index<R>>(block.out, block.count);
                   Vec<R> corner[4];
                   STN_UNROLL
                   for (int k = 0; k < 4; ++k)
                     corner[k] = where == block.position(k) ? g : Vec<R>{};
                   block.write(static_cast<T*>(input_grad), corner);
                 });
}

void avg_pool(const PoolParams& p, In input, Out output) {
  for_each_block(p, nullptr,
                 [=, scale = 1 / divisor(p), two_rows = window_size(p) == 4](
                     auto tag, const auto& block) STN_LAMBDA {
                   using T = typename decltype(tag)::type;
                   Vec<Compute<T>> corner[4];
                   block.read(static_cast<const T*>(input), corner);
                   auto sum = corner[0] + corner[1];
                   if (two_rows) sum += corner[2] + corner[3];
                   store(static_cast<T*>(output) + block.out, sum * Compute<T>(scale), block.count);
                 });
}

void avg_pool_grad(const PoolParams& p, In grad, Out input_grad) {
  for_each_block(p, input_grad,
                 [=, scale = 1 / divisor(p)](auto tag, const auto& block) STN_LAMBDA {
                   using T = typename decltype(tag)::type;
                   using R = Compute<T>;
                   const Vec<R> corner_grad =
                       load<R>(static_cast<const T*>(grad) + block.out, block.count) * R(scale);
                   block.write(static_cast<T*>(input_grad),
                               {corner_grad, corner_grad, corner_grad, corner_grad});
                 });
}

}  // namespace stn::halve
