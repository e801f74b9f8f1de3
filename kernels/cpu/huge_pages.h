// Fresh memory faults on every page that is first written, which for a large buffer can take longer
// than the kernel that fills it.
#pragma once

#include <sys/mman.h>

#include <cstdint>

#include "common/portable.h"

namespace stn {

// Asks for huge pages, as numpy does, on those that lie wholly inside the buffer.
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
