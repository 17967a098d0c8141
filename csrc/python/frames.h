// The interpreter's frames, read directly. The public API needs the GIL, builds an object a frame, and
// keeps a copy of the locals, tensors included. This is C because CPython's internal headers are.
#pragma once

#include <Python.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  PyCodeObject* code;
  int offset;  // of the running instruction, in bytes
  void* frame;
} CommtraceFrame;

// The calling thread's frames, innermost first. The GIL is not needed: they cannot change while it is here.
size_t commtraceOwnFrames(CommtraceFrame* frames, size_t capacity);

// A borrowed reference to a local variable, or NULL if it is unbound.
PyObject* commtraceFrameLocal(const CommtraceFrame* frame, int slot);

// The pointers belong to another thread, and may be stale: follow them only through a CommtraceCopy.
typedef struct {
  unsigned long thread;
  const void* filename;
  const void* function;
  const void* lineTable;
  int firstLine;
  int offset;
} CommtraceForeignFrame;

// Copies memory that may have been freed, and returns 0 where a plain read would crash.
typedef int (*CommtraceCopy)(void* context, void* to, const void* from, size_t size);
typedef void (*CommtraceVisit)(void* context, const CommtraceForeignFrame* frame);

// Visits every thread's frames, innermost first, without the GIL.
void commtraceAllFrames(CommtraceCopy copy, CommtraceVisit visit, void* context);

#ifdef __cplusplus
}
#endif
