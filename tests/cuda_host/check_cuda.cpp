// Runs the CUDA kernels on the host against the oracle, in each order of threads and blocks.
// With an argument it stops at the first failure, which is all that a mutant needs to show.
#include <cstdlib>
#include <stdexcept>

#include "../kernels/check.h"
#include "host_runtime.h"

int main(int argument_count, char**) {
  const std::pair<const char*, host::Order> orders[] = {{"forward", host::Order::forward},
                                                        {"reverse", host::Order::reverse},
                                                        {"random", host::Order::random}};
  int failed = 0;
  try {
    for (const auto& [name, order] : orders) {
      host::Stream stream(order, 1);
      failed += check::run_all(
          name, [&](const auto& problem) { stream.run(problem); }, argument_count > 1);
      if (failed > 0 && argument_count > 1) break;
    }
  } catch (const std::runtime_error& error) {
    std::printf("FAILED: %s\n", error.what());
    return EXIT_FAILURE;
  }
  return failed != 0;
}
