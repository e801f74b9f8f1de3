// Serves the kernels of the library named on the command line, for remote.py.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

namespace {

using Bytes = std::vector<char>;
using Range = void (*)(int64_t, int64_t, void*);

// Reports an odd number of threads, so that the work is rarely divided evenly.
int count_threads(uint32_t* count) {
  *count = 3;
  return 0;
}

int parallel_for(int64_t begin, int64_t end, int64_t, Range body, void* context) {
  std::vector<std::thread> threads;
  for (int64_t i = begin; i < end; ++i) threads.emplace_back(body, i, i + 1, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

// Ends the program when the client has gone.
Bytes receive() {
  int64_t size;
  if (fread(&size, sizeof size, 1, stdin) != 1) exit(0);
  Bytes bytes(size);
  if (fread(bytes.data(), 1, size, stdin) != size_t(size)) exit(2);
  return bytes;
}

}  // namespace

int main(int argc, char** argv) {
  void* library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : nullptr;
  if (!library) {
    fprintf(stderr, "%s\n", argc == 2 ? dlerror() : "usage: kernel_server LIBRARY");
    return 2;
  }
  using UseThreads = void (*)(decltype(&parallel_for), decltype(&count_threads));
  reinterpret_cast<UseThreads>(dlsym(library, "stn_use_threads"))(parallel_for, count_threads);

  for (;;) {
    const Bytes name = receive(), params = receive();
    int64_t counts[2];  // inputs, and all buffers
    memcpy(counts, receive().data(), sizeof counts);
    std::vector<Bytes> buffers(counts[1]);
    std::vector<void*> pointers(counts[1] + 1);
    for (int64_t i = 0; i < counts[1]; ++i) pointers[i] = (buffers[i] = receive()).data();

    void* kernel = dlsym(library, ("stn_" + std::string(name.begin(), name.end())).c_str());
    if (reinterpret_cast<int (*)(const void*, void* const*)>(kernel)(params.data(),
                                                                     pointers.data()))
      return 1;
    for (int64_t i = counts[0]; i < counts[1]; ++i)
      fwrite(buffers[i].data(), 1, buffers[i].size(), stdout);
    fflush(stdout);
  }
}
