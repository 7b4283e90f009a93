#include <thread>

#include "check_tokens.h"
#include "cpu/kernels.h"

namespace camels::cpu::avx512_tiles {
extern const Kernels kKernels;
}

template <class T>
void multiply_by_loops(const camels::cpu::Product& product) {
  const auto at = [](const camels::Matrix& matrix, int64_t i, int64_t j) {
    return static_cast<const T*>(matrix.data)[i * matrix.row_stride + j * matrix.col_stride];
  };
  const auto& [left, right, out, out_stride] = product;
  for (int64_t i = 0; i < left.rows; ++i) {
    for (int64_t j = 0; j < right.cols; ++j) {
      double sum = 0;
      for (int64_t k = 0; k < left.cols; ++k) sum += at(left, i, k) * at(right, k, j);
      static_cast<T*>(out)[i * out_stride + j] = static_cast<T>(sum);
    }
  }
}

int main() {
  using namespace camels;
  const cpu::ThreadPool pool{3, [](int64_t workers, void (*work)(void*), void* context) {
                               std::vector<std::thread> threads;
                               while (workers-- > 0) threads.emplace_back(work, context);
                               for (std::thread& thread : threads) thread.join();
                             }};
  std::vector<const cpu::Kernels*> builds = cpu::supported_kernels();
  builds.push_back(&cpu::avx512_tiles::kKernels);
  int failed = 0;
  for (const cpu::Kernels* kernels : builds) {
    const auto run = [&](const auto& problem) { kernels->run(problem, pool); };
    failed += check::run_all(kernels->isa, run);
    failed += check::run_token_cases(kernels->isa, [&](auto& in) {
      return anchor_passes(in, run) && gram_passes(in, run) && fused_gram_passes(in, run);
    });
  }
  // With a host's product, which takes even small matrices here.
  cpu::ThreadPool host = pool;
  host.multiply = [](const cpu::Product& product) {
    if (product.left.type == Float::f64) return multiply_by_loops<double>(product);
    multiply_by_loops<float>(product);
  };
  host.multiply_from = 1;
  failed += check::run_all("host's product",
                           [&](const auto& problem) { builds.back()->run(problem, host); });
  return failed != 0;
}
