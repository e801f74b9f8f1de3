// The C interface. Each kernel has an entry point `int stn_<kernel>(params, buffers)`, whose
// buffers are in the order of the arguments in kernels.h. It returns 0 on success, and 1 if it ran
// out of memory.
#include <new>
#include <utility>

#include "cpu/huge_pages.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace {

template <class Params, class... Buffers, std::size_t... I>
void call(void (*kernel)(const Params&, Buffers...), const Params& params, void* const* buffers,
          std::index_sequence<I...>) {
  kernel(params, buffers[I]...);
}

template <class Params, class... Buffers>
int run(void (*kernel)(const Params&, Buffers...), const void* params, void* const* buffers) {
  try {
    call(kernel, *static_cast<const Params*>(params), buffers,
         std::index_sequence_for<Buffers...>{});
  } catch (const std::bad_alloc&) {
    return 1;
  }
  return 0;
}

}  // namespace

#define STN_EXPORT extern "C" __attribute__((visibility("default")))
#define STN_ENTRY(kernel)                                                 \
  STN_EXPORT int stn_##kernel(const void* params, void* const* buffers) { \
    return run(stn::kernel, params, buffers);                             \
  }

// CMakeLists.txt generates entries.h, which has kInterfaceVersion and an STN_ENTRY for each kernel.
#include "entries.h"

STN_EXPORT int stn_interface_version() { return kInterfaceVersion; }

STN_EXPORT void stn_use_threads(stn::ParallelFor parallel_for, stn::CountThreads count_threads) {
  stn::use_threads(parallel_for, count_threads);
}

// Asks the operating system to use huge pages for buffers[0], whose size is *bytes. The signature
// is that of a kernel's entry point, so that this function can be called in the same way.
STN_EXPORT int stn_prefer_huge_pages(const stn::i64* bytes, void* const* buffers) {
  stn::prefer_huge_pages(buffers[0], *bytes);
  return 0;
}
