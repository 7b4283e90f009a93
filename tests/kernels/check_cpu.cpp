#include <thread>

#include "check.h"
#include "cpu/kernels.h"

namespace camels::cpu::avx512_tiles {
extern const Kernels kKernels;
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
    failed +=
        check::run_all(kernels->isa, [&](const auto& problem) { kernels->run(problem, pool); });
  }
  return failed != 0;
}
