#pragma once

#include <pthread.h>

#include <csignal>

namespace commtrace {

// The first thing that each of the tracer's threads does. Signals are the job's: one delivered here would not
// interrupt its main thread. A fault cannot be put off, though, and kills the process if its signal is
// blocked.
inline void beginOwnThread(const char* name) {
  sigset_t blocked;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGBUS);
  sigdelset(&blocked, SIGSEGV);
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
  pthread_setname_np(pthread_self(), name);
}

}  // namespace commtrace
