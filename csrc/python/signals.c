// Python runs handlers only on the thread that it takes for the main one, so a hold tells it that there is
// none. The public ways fall short: a blocked signal goes to another thread and still trips the handler, and
// replacing handlers costs system calls and resets their flags. This is C because CPython's headers are.
#define Py_BUILD_CORE_MODULE
#include "python/signals.h"

#include <Python.h>
#include <internal/pycore_runtime.h>

static int signalIsPending(void) {
#if PY_VERSION_HEX >= 0x030C0000
  const void* flag = &_PyRuntime.signals.is_tripped;
#else
  const void* flag = &_PyRuntime.ceval.signals_pending;
#endif
  return __atomic_load_n((const int*)flag, __ATOMIC_SEQ_CST);
}

static int runHandlers(void* unused) {
  (void)unused;
  return PyErr_CheckSignals();
}

int commtraceHoldSignals(void) {
  if (__atomic_load_n(&_PyRuntime.main_thread, __ATOMIC_RELAXED) != (unsigned long)pthread_self()) {
    return 0;
  }
  __atomic_store_n(&_PyRuntime.main_thread, 0, __ATOMIC_RELAXED);
  return 1;
}

void commtraceReleaseSignals(void) {
  __atomic_store_n(&_PyRuntime.main_thread, (unsigned long)pthread_self(), __ATOMIC_RELAXED);
  // A signal that comes to this thread must find either the store done or the test still ahead.
  __atomic_signal_fence(__ATOMIC_SEQ_CST);
  // The interpreter has passed over the signal, and would not look again by itself.
  if (signalIsPending()) {
    Py_AddPendingCall(runHandlers, NULL);
  }
}
