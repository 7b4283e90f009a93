// All that differs between nvcc and the tests' host runner, which compiles these same sources.
#pragma once

#ifdef __CUDACC__

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#define CAMELS_UNROLLED _Pragma("unroll")
#define CAMELS_UNROLLED_BY_FOUR _Pragma("unroll 4")
#define CAMELS_NOT_UNROLLED _Pragma("unroll 1")
#define CAMELS_OUT_OF_LINE __noinline__

namespace camels::cuda {

__device__ inline void* shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return bytes;
}

// The host runner counts these.
template <class T>
__device__ T multiply_add(T a, T b, T c) {
  return fma(a, b, c);
}

// A product that is never fused with a later sum, so that equal products cancel exactly.
__device__ inline float rounded_product(float a, float b) {
  return __fmul_rn(a, b);
}

__device__ inline double rounded_product(double a, double b) {
  return __dmul_rn(a, b);
}

template <class Arguments>
void launch_kernel(const char* name, void (*kernel)(Arguments), int blocks, int threads,
                   size_t shared_bytes, void* stream, const Arguments& arguments) {
  kernel<<<blocks, threads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(arguments);
  const cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("camels_ext could not launch its ") + name +
                             " kernel: " + cudaGetErrorString(error));
  }
}

// Null for a device that works. After a kernel's fault, every call that needs the device's context
// fails, and this one does so without waiting.
inline const char* device_fault(int index) {
  int current = index;
  size_t free = 0, total = 0;
  cudaGetDevice(&current);
  cudaError_t error = cudaSetDevice(index);
  if (error == cudaSuccess) error = cudaMemGetInfo(&free, &total);
  cudaSetDevice(current);
  cudaGetLastError();  // or the next launch would report it
  const bool works = error == cudaSuccess || error == cudaErrorMemoryAllocation;
  return works ? nullptr : cudaGetErrorString(error);
}

}  // namespace camels::cuda

#else
#include "host_runtime.h"
#endif
