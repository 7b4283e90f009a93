#include "kernels.h"

namespace camels::cpu {

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#ifdef CAMELS_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bw")) {
      supported.push_back(&avx512::kKernels);
    }
    supported.push_back(&avx2::kKernels);
  }
#endif
  supported.push_back(&portable::kKernels);
  return supported;
}

bool own_products_are_faster() {
#ifdef CAMELS_X86
  return supported_kernels().front() == &avx512::kKernels && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace camels::cpu
