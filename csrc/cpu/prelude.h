// Everything that impl/ uses from outside. An isa_*.cpp includes this before it switches the
// target, so that inline functions which the linker shares between builds stay baseline code.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "../half.h"
#include "kernels.h"
#include "task_groups.h"

#define CAMELS_PRAGMA(...) _Pragma(#__VA_ARGS__)
#define CAMELS_UNROLL _Pragma("GCC unroll 16")
#define CAMELS_INLINE inline __attribute__((always_inline))

#if defined(__clang__)
#define CAMELS_BEGIN_TARGET(features) \
  CAMELS_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define CAMELS_END_TARGET CAMELS_PRAGMA(clang attribute pop)
#else
#define CAMELS_BEGIN_TARGET(features) \
  CAMELS_PRAGMA(GCC push_options) CAMELS_PRAGMA(GCC target(features))
#define CAMELS_END_TARGET CAMELS_PRAGMA(GCC pop_options)
#endif
