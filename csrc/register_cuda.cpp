// Binds the CUDA kernels to the operators that the CPU library declares.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>

#include <cstdlib>
#include <vector>

#include "cuda/kernels.h"
#include "token_operators.h"

namespace camels {
namespace {

// One call's scratch, from torch's allocator. It is released when the call returns, which is safe:
// the allocator hands a block on only to later work on the same stream.
class Scratch {
 public:
  explicit Scratch(const Placement& place) : place_(place) {}

  // Small requests share a block, since each allocation costs about as much as a launch.
  void* allocate(size_t bytes) {
    // That variable is set for memory checkers, which need to see each buffer's own bounds.
    static const bool pooled = std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING") == nullptr;
    constexpr size_t kAlignment = 256, kLeastBlock = 256 * 1024;
    if (pooled) bytes = (bytes + kAlignment - 1) / kAlignment * kAlignment;
    if (bytes > free_) {
      free_ = pooled ? std::max(bytes, kLeastBlock) : bytes;
      blocks_.push_back(place_.empty({static_cast<int64_t>(free_)}, aoti_torch_dtype_uint8()));
      next_ = static_cast<char*>(blocks_.back().mutable_data_ptr());
    }
    free_ -= bytes;
    next_ += bytes;
    return next_ - bytes;
  }

 private:
  const Placement& place_;
  std::vector<Tensor> blocks_;
  char* next_ = nullptr;
  size_t free_ = 0;
};

struct CudaBackend {
  static constexpr auto why_allocation_failed = cuda::why_allocation_failed;

  template <class Problem>
  static void run(const Problem& problem, const Placement& place) {
    const torch::stable::accelerator::DeviceGuard guard(place.index());
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(place.index(), &stream));
    Scratch scratch(place);
    cuda::run(problem, {stream, [&](size_t bytes) { return scratch.allocate(bytes); }});
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(camels_ext, CUDA, library) {
  register_operators<CudaBackend>(library);
  register_token_operators<CudaBackend>(library);
}

}  // namespace camels
