// Keeps the job's signal handlers out of the tracer's Python.
//
// Python runs a handler in the middle of whatever Python the main thread is running. In ours, what the
// handler raises could be caught as a fault of the tracer's, or by a library that we call. While signals are
// held, our Python is like C code to the job: the handler runs as soon as the job's own Python goes on.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

// Neither needs the GIL. The first returns 0 if there is nothing to release: on any thread but the main one,
// and inside another hold.
int commtraceHoldSignals(void);
void commtraceReleaseSignals(void);

#ifdef __cplusplus
}

namespace commtrace {

class SignalsHeld {
 public:
  SignalsHeld() = default;
  SignalsHeld(const SignalsHeld&) = delete;
  ~SignalsHeld() {
    if (held_) {
      commtraceReleaseSignals();
    }
  }

 private:
  const bool held_ = commtraceHoldSignals();
};

}  // namespace commtrace
#endif
