// The first write to each page of newly allocated memory causes a page fault. For a large buffer,
// these faults can take longer than the kernel that fills it. Huge pages need far fewer faults.
#pragma once

#include <sys/mman.h>

#include <cstdint>

#include "common/portable.h"

namespace stn {

// Asks the operating system to use huge pages for the buffer, as NumPy does. The request covers
// only the 2 MB pages that lie entirely inside the buffer.
inline void prefer_huge_pages([[maybe_unused]] void* buffer, [[maybe_unused]] i64 bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(buffer);
  const std::uintptr_t first = (start + kPage - 1) / kPage * kPage,
                       end = (start + bytes) / kPage * kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace stn
