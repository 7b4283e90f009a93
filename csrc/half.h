// The two 16-bit float types, converted with integer operations that host and device code share.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define CAMELS_ANYWHERE __host__ __device__ __forceinline__
#else
#define CAMELS_ANYWHERE inline __attribute__((always_inline))
#endif

namespace camels {

template <class To, class From>
CAMELS_ANYWHERE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  uint16_t bits;

  CAMELS_ANYWHERE explicit BFloat16(float value) {
    const auto wide = bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : uint16_t((wide + 0x7fff + (wide >> 16 & 1)) >> 16);
  }

  CAMELS_ANYWHERE static float widen(uint16_t bits) {
    return bit_cast<float>(uint32_t{bits} << 16);
  }
  CAMELS_ANYWHERE operator float() const { return widen(bits); }
};

struct Half {
  uint16_t bits;

  CAMELS_ANYWHERE explicit Half(float value) {
    const auto wide = bit_cast<uint32_t>(value);
    const uint32_t magnitude = wide & 0x7fffffff;
    uint32_t narrow;
    if (magnitude >= 0x47800000) {  // 65536 or more
      narrow = value != value ? 0x7e00 : 0x7c00;
    } else if (magnitude < 0x38800000) {  // subnormal: adding 0.5 rounds to its unit, 2^-24
      narrow = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
    } else {  // moves the exponent's bias from 127 to 15, and rounds to nearest even
      narrow = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    }
    bits = uint16_t((wide >> 16 & 0x8000) | narrow);
  }

  // Branch-free, so that it vectorises, and with no subnormal float for flush-to-zero to lose.
  CAMELS_ANYWHERE static float widen(uint16_t bits) {
    const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
    const auto significand = int32_t(fraction | uint32_t{exponent != 0} << 10);
    const uint32_t power = (exponent + (exponent == 0) + 102) | (exponent == 31) * 255;
    return float(significand) * bit_cast<float>(uint32_t(bits >> 15) << 31 | power << 23);
  }

  CAMELS_ANYWHERE operator float() const { return widen(bits); }
};

}  // namespace camels
