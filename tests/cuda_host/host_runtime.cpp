// The scheduler. It lets each thread run as far ahead as CUDA allows: a lane until its warp's next
// shuffle, and a warp until the block's next barrier. A missing barrier then changes the result.
#include "host_runtime.h"

#include <algorithm>
#include <array>
#include <deque>
#include <numeric>
#include <random>
#include <stdexcept>

#include "fibre.h"

Dimension threadIdx, blockIdx, blockDim, gridDim;

namespace host {

int64_t multiply_adds;
std::string fault;

namespace {

constexpr int kWarp = 32;
#ifdef CAMELS_SANITIZE
constexpr size_t kGuardBytes = 0;  // the sanitizer's own guards catch reads too
#else
constexpr size_t kGuardBytes = 256;
#endif

enum class Wait { end, barrier, shuffle };

struct Stop {
  Wait wait;
  int line;
  bool operator!=(const Stop& other) const { return wait != other.wait || line != other.line; }
};

std::deque<Fibre> fibres;
std::array<Stop, 1024> stops;
std::array<uint64_t, kWarp> offered, exchanged;
const std::function<void()>* current_kernel;
void* shared;
bool partial_mask;

void stop(Wait wait, int line) {
  stops[threadIdx.x] = {wait, line};
  Fibre::yield();
}

void thread_body() {
  for (;;) {
    (*current_kernel)();
    stop(Wait::end, 0);
  }
}

void require_same_stop(int first, int count, const std::string& kernel) {
  for (int thread = first; thread < first + count; ++thread) {
    if (!(stops[thread] != stops[first]) && !partial_mask) continue;
    const std::string message =
        partial_mask ? "a shuffle with a partial mask in " + kernel
                     : "divergent barrier in " + kernel + ": threads " + std::to_string(first) +
                           " and " + std::to_string(thread) + " stopped at lines " +
                           std::to_string(stops[first].line) + " and " +
                           std::to_string(stops[thread].line) + " (0 is the kernel's end)";
    fibres.clear();  // they are in the middle of the kernel
    partial_mask = false;
    throw std::runtime_error(message);
  }
}

}  // namespace

PoisonedMemory::PoisonedMemory(size_t bytes)
    : bytes_(bytes), block_(new unsigned char[bytes + 2 * kGuardBytes]) {
  std::memset(block_.get(), 0xff, bytes + 2 * kGuardBytes);
}

void* PoisonedMemory::data() const {
  return block_.get() + kGuardBytes;
}

void PoisonedMemory::check_guards() const {
  for (const unsigned char* guard : {block_.get(), block_.get() + kGuardBytes + bytes_}) {
    if (std::any_of(guard, guard + kGuardBytes, [](unsigned char byte) { return byte != 0xff; })) {
      throw std::runtime_error("a kernel wrote outside its memory");
    }
  }
}

void* block_shared_memory() {
  return shared;
}

void wait_for_block(int line) {
  stop(Wait::barrier, line);
}

uint64_t exchange_in_warp(unsigned mask, uint64_t value, int distance, int line) {
  partial_mask |= mask != 0xffffffff;
  offered[threadIdx.x % kWarp] = value;
  stop(Wait::shuffle, line);
  return exchanged[(threadIdx.x ^ distance) % kWarp];
}

void Stream::execute(Launch launch, const std::function<void()>& kernel) {
  if (launch.blocks < 1 || launch.threads < 1 || launch.threads > 1024 ||
      launch.threads % kWarp != 0 || launch.shared_bytes > 48 * 1024) {
    throw std::runtime_error("invalid launch configuration for " + launch.kernel);
  }
  std::mt19937 random(seed + launches.size());
  const auto turns = [&](int count) {
    std::vector<int> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    if (order == Order::reverse) std::reverse(numbers.begin(), numbers.end());
    if (order == Order::random) std::shuffle(numbers.begin(), numbers.end(), random);
    return numbers;
  };
  const auto run_warp = [&](int first) {
    const std::vector<int> lanes = turns(kWarp);
    do {
      for (const int lane : lanes) fibres[threadIdx.x = first + lane].resume();
      require_same_stop(first, kWarp, launch.kernel);
      exchanged = offered;
    } while (stops[first].wait == Wait::shuffle);
  };

  while (fibres.size() < size_t(launch.threads)) fibres.emplace_back(thread_body);
  current_kernel = &kernel;
  gridDim.x = launch.blocks;
  blockDim.x = launch.threads;
  for (const int block : turns(launch.blocks)) {
    blockIdx.x = block;
    const PoisonedMemory memory(launch.shared_bytes);
    shared = memory.data();
    multiply_adds = 0;
    do {
      for (const int warp : turns(launch.threads / kWarp)) run_warp(warp * kWarp);
      require_same_stop(0, launch.threads, launch.kernel);
      launch.barriers += stops[0].wait == Wait::barrier;
    } while (stops[0].wait == Wait::barrier);
    memory.check_guards();
    launch.multiply_adds += multiply_adds;
    launch.busy_blocks += multiply_adds > 0;
  }
  launches.push_back(launch);
}

}  // namespace host
