// The kernel for `pad` and `flip`. Each thread copies one element in each of several slices along
// the outermost axis. These elements have the same position within their slices, so the thread
// computes that position only once.
//
// If neighboring tensor elements can be copied together, the Python caller treats them as one wider
// element, called a joined element. The original tensor elements are called its "parts".
//
//   kBytes     the size of a joined element in bytes
//   kParts     the number of parts in a joined element. It is 1 if the kernel never needs to
//              access single parts.
//   kReversed  whether the order of the parts is reversed
//   kVector    the number of slices per thread
#include "cuda/remap.h"

namespace stn {

STN_INLINE int part_bytes() { return kBytes / kParts; }

// A Chunk packs several tensor elements ("parts"). This function copies the element at index `from`
// of `source` to index `to` of `target`. The destination bits in `target` must be zero before the
// call.
STN_INLINE void move_part(const Chunk& source, int from, Chunk& target, int to) {
  const int bytes = smaller(part_bytes(), 4);
  STN_UNROLL
  for (int done = 0; done < part_bytes(); done += 4) {
    const int a = from * part_bytes() + done, b = to * part_bytes() + done;
    const u32 bits = source.word[a / 4] >> (a % 4 * 8) & (~0u >> (32 - 8 * bytes));
    target.word[b / 4] |= bits << (b % 4 * 8);
  }
}

STN_INLINE Chunk reversed(const Chunk& chunk) {
  Chunk result = {};
  STN_UNROLL
  for (int j = 0; j < kParts; ++j) move_part(chunk, kParts - 1 - j, result, j);
  return result;
}

// The kernel normally moves kParts adjacent elements ("parts") as one vector. This function returns
// whether the elements of output vector `o` must instead be read one at a time. That is needed
// if the vector lies in reflection or replication padding, because its elements are then not
// consecutive in the input.
STN_INLINE bool comes_in_parts(const MapAxis& row, I o) {
  if (kParts == 1 || kWhole(0) || kPadding == kConstant || kPadding == kCircular) return false;
  return o < I(row.before) || o >= I(row.before + row.in);
}

STN_INLINE void read_parts(const MapAxis& row, I o, In input, const I* starts, Chunk* chunks) {
  const MapAxis parts = {row.in * kParts, row.out * kParts, row.before * kParts, 1};
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) chunks[v] = {};
  STN_UNROLL
  for (int j = 0; j < kParts; ++j) {
    const In part = input + i64(input_of(parts, kPadding, o * kParts + j)) * part_bytes();
    STN_UNROLL
    for (int v = 0; v < kVector; ++v) {
      move_part(read_chunk(part + i64(starts[v]) * kBytes, part_bytes()), 0, chunks[v], j);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    stn_remap(const __grid_constant__ RemapParams p, const __grid_constant__ RemapLayout layout,
              In input, Out output) {
  const I number = thread_number(), threads = I(layout.threads);
  if (number >= threads) return;

  // Converts output index o along axis a to an input index, and adds that index times the axis's
  // stride to `from`. Returns false, and adds nothing, if o lies in constant padding.
  const auto add_input_offset = [&](int a, I o, I& from) {
    const I i = kWhole(a) ? o : input_of(p.axis[a], kPadding, o);
    const bool inside = kWhole(a) || kPadding != kConstant || i >= 0;
    from += inside ? i * I(p.axis[a].stride) : 0;
    return inside;
  };

  const int last = kRank - 1;
  I slice = number, inner = I(p.offset);
  const I column = last > 0 ? take_digit(slice, layout.size[0]) : 0;
  const bool in_parts = last > 0 && comes_in_parts(p.axis[0], column);
  bool inner_inside = last == 0 || in_parts || add_input_offset(0, column, inner);
  STN_UNROLL
  for (int a = 1; a < last; ++a)
    inner_inside &= add_input_offset(a, take_digit(slice, layout.size[a]), inner);

  const I slices = I(p.axis[last].out), apart = I(layout.size[last].value);
  I from[kMostValues];
  bool inside[kMostValues];
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    from[v] = inner;
    inside[v] =
        add_input_offset(last, smaller(slice + v * apart, slices - 1), from[v]) && inner_inside;
  }

  Chunk chunk[kMostValues];
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    chunk[v] = {{u32(p.value[0]), u32(p.value[0] >> 32), u32(p.value[1]), u32(p.value[1] >> 32)}};
    if (inside[v] && !in_parts) chunk[v] = read_chunk(input + i64(from[v]) * kBytes, kBytes);
  }
  if (in_parts) read_parts(p.axis[0], column, input, from, chunk);
  STN_UNROLL
  for (int v = 0; v < kVector; ++v) {
    const Out to = output + i64(number + v * threads) * kBytes;
    if (slice + v * apart < slices)
      write_chunk(to, kBytes, kReversed ? reversed(chunk[v]) : chunk[v]);
  }
}

}  // namespace stn
