// A coroutine with its own stack. makecontext starts it; after that, switches use _longjmp, which
// unlike swapcontext makes no system call.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <memory>

#ifdef CAMELS_SANITIZE
#include <sanitizer/common_interface_defs.h>
#else
inline void __sanitizer_start_switch_fiber(void**, const void*, size_t) {}
inline void __sanitizer_finish_switch_fiber(void*, const void**, size_t*) {}
#endif

namespace host {

class Fibre {
 public:
  // `body` must never return.
  explicit Fibre(void (*body)()) : body_(body), stack_(new char[kStackBytes]) {}

  // Runs the fibre until it yields.
  void resume() {
    running_ = this;
    __sanitizer_start_switch_fiber(&scheduler_frames_, stack_.get(), kStackBytes);
    if (_setjmp(scheduler_) == 0) {
      if (started_) _longjmp(state_, 1);
      start();
    }
    __sanitizer_finish_switch_fiber(scheduler_frames_, nullptr, nullptr);
  }

  static void yield() {
    __sanitizer_start_switch_fiber(&running_->frames_, scheduler_stack_, scheduler_bytes_);
    if (_setjmp(running_->state_) == 0) _longjmp(scheduler_, 1);
    arrive();
  }

 private:
  static constexpr size_t kStackBytes = 64 * 1024;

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
  jmp_buf state_;
  void* frames_ = nullptr;
  bool started_ = false;

  static inline Fibre* running_;
  static inline jmp_buf scheduler_;
  static inline void* scheduler_frames_;
  static inline const void* scheduler_stack_;
  static inline size_t scheduler_bytes_;
};

}  // namespace host
