// The CPU kernels are built once for each instruction set, such as "avx2". This file checks whether
// the processor supports a given one of these builds. It is a separate library that uses no special
// instructions, so Python can call it before loading any kernels.
#include <cstring>

using std::strcmp;

extern "C" int stn_cpu_runs(const char* name) {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  if (strcmp(name, "avx2") == 0) return avx2;
  if (strcmp(name, "avx512") == 0) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#elif defined(__aarch64__)
  if (strcmp(name, "neon") == 0) return 1;
#endif
  return strcmp(name, "scalar") == 0;
}
