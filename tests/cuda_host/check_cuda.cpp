// Runs the CUDA kernels on the host against the oracle, up to the first failure. Each argument
// names an order of threads and blocks.
#include <cstdlib>
#include <map>
#include <stdexcept>

#include "../kernels/check_tokens.h"
#include "host_runtime.h"

int main(int count, char** arguments) {
  const std::map<std::string, host::Order> orders = {{"forward", host::Order::forward},
                                                     {"reverse", host::Order::reverse},
                                                     {"random", host::Order::random}};
  try {
    for (int i = 1; i < count; ++i) {
      host::Stream stream(orders.at(arguments[i]), 1);
      const auto run = [&](const auto& problem) { stream.run(problem); };
      const auto passes = [&](auto& in) { return anchor_passes(in, run) && gram_passes(in, run); };
      if (check::run_token_cases(arguments[i], passes) > 0) return EXIT_FAILURE;
      if (check::run_all(arguments[i], run, /*stop_at_failure=*/true) > 0) return EXIT_FAILURE;
    }
  } catch (const std::runtime_error& error) {
    std::printf("FAILED: %s\n", error.what());
    return EXIT_FAILURE;
  }
  return count > 1 ? EXIT_SUCCESS : EXIT_FAILURE;
}
