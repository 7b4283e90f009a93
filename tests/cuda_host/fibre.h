// A coroutine with its own stack. makecontext starts it. After that, switches use the compiler's
// bare setjmp and longjmp: swapcontext makes a system call, and AddressSanitizer intercepts the C
// library's longjmp at a hundred times the cost of a switch.
#pragma once

#include <ucontext.h>

#include <memory>

#ifdef CAMELS_SANITIZE
#include <sanitizer/common_interface_defs.h>
#else
inline void __sanitizer_start_switch_fiber(void**, const void*, size_t) {}
inline void __sanitizer_finish_switch_fiber(void*, const void**, size_t*) {}
#endif

#define HOST_SWITCH __attribute__((noinline, no_sanitize("address")))

namespace host {

class Fibre {
 public:
  // `body` must never return.
  explicit Fibre(void (*body)()) : body_(body), stack_(new char[kStackBytes]) {}

  // Runs the fibre until it yields.
  HOST_SWITCH void resume() {
    running_ = this;
    __sanitizer_start_switch_fiber(&scheduler_frames_, stack_.get(), kStackBytes);
    if (__builtin_setjmp(scheduler_) == 0) {
      if (started_) jump(state_);
      start();
    }
    __sanitizer_finish_switch_fiber(scheduler_frames_, nullptr, nullptr);
  }

  HOST_SWITCH static void yield() {
    __sanitizer_start_switch_fiber(&running_->frames_, scheduler_stack_, scheduler_bytes_);
    if (__builtin_setjmp(running_->state_) == 0) jump(scheduler_);
    arrive();
  }

 private:
  static constexpr size_t kStackBytes = 64 * 1024;

  using Context = void* [5];

  HOST_SWITCH static void jump(Context to) { __builtin_longjmp(to, 1); }

  static void arrive() {
    __sanitizer_finish_switch_fiber(running_->frames_, &scheduler_stack_, &scheduler_bytes_);
  }

  void start() {
    started_ = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack_.get();
    context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, [] { arrive(), running_->body_(); }, 0);
    setcontext(&context);
  }

  void (*body_)();
  std::unique_ptr<char[]> stack_;
  Context state_;
  void* frames_ = nullptr;
  bool started_ = false;

  static inline Fibre* running_;
  static inline Context scheduler_;
  static inline void* scheduler_frames_;
  static inline const void* scheduler_stack_;
  static inline size_t scheduler_bytes_;
};

}  // namespace host
