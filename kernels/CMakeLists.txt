# Builds one shared library for each instruction set, all from the same sources. Python selects one
# of them at run time.
cmake_minimum_required(VERSION 3.20)
project(stn_kernels LANGUAGES NONE)

set(STN_TARGETS all CACHE STRING
  "Instruction sets to build: a list, 'all' for this architecture, or 'native' for this processor")
option(STN_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(destination stn/backends/lib)

# Skips the build, so that the package still installs without a usable compiler. The reason is saved
# in a file, and `stn doctor` shows it.
macro(build_nothing reason)
  message(WARNING "stn-toolkit: ${reason}. The package will use its slower reference backend. \
To get the fast kernels, install GCC 10 or later, or Clang, and then reinstall the package.")
  file(WRITE ${CMAKE_BINARY_DIR}/not-built.txt "${reason}")
  install(FILES ${CMAKE_BINARY_DIR}/not-built.txt DESTINATION ${destination})
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER AND "$ENV{CXX}" MATCHES "g\\+\\+( |$)")
  # The build backend sets CXX to the compiler that Python was built with. That compiler may not be
  # installed here, so look for another one.
  unset(ENV{CXX})
  unset(CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  check_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER)
  build_nothing("no working C++ compiler was found when the package was installed")
endif()
enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32
   OR (CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 10))
  build_nothing("the kernels need GCC 10 or Clang, on Linux or macOS, but the package was \
installed with ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} on ${CMAKE_SYSTEM_NAME}")
endif()

set(flags_avx2 -DSTN_AVX2 -mavx2 -mfma -mf16c -mbmi2)
set(flags_avx512 -DSTN_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mbmi2)
set(flags_neon -DSTN_NEON)
set(flags_scalar -O1)  # few machines use this build, and -O1 makes every install faster

if(STN_TARGETS MATCHES "^(all|native)$")
  set(possible scalar)  # ordered from the fastest to the slowest
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    list(PREPEND possible neon)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(PREPEND possible avx512 avx2)
  endif()
  if(STN_TARGETS STREQUAL "native")
    include(CheckCXXSourceRuns)
    file(READ probe.cpp probe)
    foreach(target IN LISTS possible)
      check_cxx_source_runs("${probe} int main() { return !stn_cpu_runs(\"${target}\"); }"
        runs_${target})
      if(runs_${target})
        set(possible ${target})
        break()
      endif()
    endforeach()
  endif()
  set(STN_TARGETS ${possible})
endif()

add_library(stn_probe MODULE probe.cpp)
set_target_properties(stn_probe PROPERTIES PREFIX lib SUFFIX .so)
install(TARGETS stn_probe LIBRARY DESTINATION ${destination})

# Generate entries.h, with a C entry point for each kernel that the headers declare. It also holds a
# hash of the parameter structs' headers, so that Python can reject a library that is out of date.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  common/params.h cpu/kernels.h)
file(READ cpu/kernels.h kernels)
string(REGEX MATCHALL "\nvoid [a-z0-9_]+" declared "${kernels}")
list(TRANSFORM declared REPLACE "\nvoid (.*)" "STN_ENTRY(\\1)\n")
list(JOIN declared "" entries)
file(SHA256 ${CMAKE_CURRENT_SOURCE_DIR}/common/params.h digest)
string(SUBSTRING ${digest} 0 7 digest)
file(CONFIGURE OUTPUT entries.h
  CONTENT "${entries}constexpr int kInterfaceVersion = 0x${digest};\n")

# The loops are vectorized explicitly, so -O3 would only increase the size and the build time.
set(CMAKE_CXX_FLAGS_RELEASE -O2)
file(GLOB sources CONFIGURE_DEPENDS cpu/*.cpp)
foreach(target IN LISTS STN_TARGETS)
  add_library(stn_${target} MODULE ${sources})
  set_target_properties(stn_${target} PROPERTIES
    CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON PREFIX lib SUFFIX .so)
  target_include_directories(stn_${target} PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})
  # Implicit fused multiply-adds are disabled, because the forward and backward passes must round a
  # coordinate identically. Strict aliasing is disabled, because the same memory is accessed both as
  # vectors and as scalars.
  target_compile_options(stn_${target} PRIVATE ${flags_${target}} -ffp-contract=off -fno-math-errno
    -fno-strict-aliasing -fno-tree-vectorize -Wall -Wextra -Wno-psabi)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC 12 warns about uninitialized vectors inside its own AVX-512 headers.
    target_compile_options(stn_${target} PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  if(STN_SANITIZE)
    set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_compile_options(stn_${target} PRIVATE ${sanitizers} -O1 -g1)
    target_link_options(stn_${target} PRIVATE ${sanitizers})
  endif()
  install(TARGETS stn_${target} LIBRARY DESTINATION ${destination})
endforeach()
