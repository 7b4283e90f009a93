// All that differs between nvcc and the tests' host runner, which compiles these same sources.
#pragma once

#ifdef __CUDACC__

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace camels::cuda {

__device__ inline void* shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return bytes;
}

template <class Arguments>
void launch(const char* name, void (*kernel)(Arguments), int blocks, int threads,
            size_t shared_bytes, void* stream, const Arguments& arguments) {
  kernel<<<blocks, threads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(arguments);
  const cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("camels_ext could not launch its ") + name +
                             " kernel: " + cudaGetErrorString(error));
  }
}

}  // namespace camels::cuda

#else
#include "host_runtime.h"
#endif
