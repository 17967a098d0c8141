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

// The next three read the calling thread's frames. The GIL is not needed: they cannot change while it is
// here.

// Names the stack that ends in `frame`, for as long as that frame stays in the call that it is making.
typedef struct {
  void* frame;  // NULL in a thread that runs no Python
  uint64_t hash;
} CommtraceStackKey;

// Hashes each frame's code and offset. The walk stops early if it comes to `known`.
CommtraceStackKey commtraceStackKey(CommtraceStackKey known);

enum { kCommtraceMostFrames = 256 };
// Innermost first. Returns how many.
size_t commtraceOwnFrames(CommtraceFrame frames[kCommtraceMostFrames]);

// A borrowed reference to a local variable, `depth` calls out from `frame`, or NULL if it is unbound.
PyObject* commtraceFrameLocal(void* frame, int depth, int slot);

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
