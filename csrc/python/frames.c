#define Py_BUILD_CORE_MODULE
#include "python/frames.h"

#include <stddef.h>

#include "base/mix_hash.h"

#if PY_VERSION_HEX < 0x030A0000 || PY_VERSION_HEX >= 0x030F0000
#error "commtrace reads the frames of Python 3.10 to 3.14"
#elif PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif

// No accessor below follows a pointer, so each also works on a copy of another thread's frame.
#if PY_VERSION_HEX < 0x030B0000

typedef PyFrameObject Frame;
static Frame* callerOf(const Frame* frame) { return frame->f_back; }
static PyCodeObject* codeOf(Frame* frame) { return frame->f_code; }
static int offsetOf(Frame* frame) { return frame->f_lasti * (int)sizeof(_Py_CODEUNIT); }
static PyObject* localOf(const Frame* frame, int slot) { return frame->f_localsplus[slot]; }
static unsigned long idOf(const PyThreadState* thread) { return thread->thread_id & 0xffffffff; }

#else

typedef _PyInterpreterFrame Frame;
static Frame* callerOf(const Frame* frame) { return frame->previous; }
static unsigned long idOf(const PyThreadState* thread) { return thread->native_thread_id; }

// NULL for the frames that the interpreter puts in for itself.
static PyCodeObject* codeOf(Frame* frame) {
#if PY_VERSION_HEX >= 0x030E0000
  return frame->owner >= FRAME_OWNED_BY_INTERPRETER || PyStackRef_IsNull(frame->f_executable)
             ? NULL
             : (PyCodeObject*)PyStackRef_AsPyObjectBorrow(frame->f_executable);
#elif PY_VERSION_HEX >= 0x030D0000
  return frame->owner == FRAME_OWNED_BY_CSTACK ? NULL : (PyCodeObject*)frame->f_executable;
#elif PY_VERSION_HEX >= 0x030C0000
  return frame->owner == FRAME_OWNED_BY_CSTACK ? NULL : frame->f_code;
#else
  return frame->f_code;
#endif
}

static int offsetOf(Frame* frame) {
  const char* first = (const char*)codeOf(frame) + offsetof(PyCodeObject, co_code_adaptive);
#if PY_VERSION_HEX >= 0x030D0000
  return (int)((const char*)frame->instr_ptr - first);
#else
  return (int)((const char*)frame->prev_instr - first);
#endif
}

static PyObject* localOf(const Frame* frame, int slot) {
#if PY_VERSION_HEX >= 0x030E0000
  const _PyStackRef value = frame->localsplus[slot];
  return PyStackRef_IsNull(value) ? NULL : PyStackRef_AsPyObjectBorrow(value);
#else
  return frame->localsplus[slot];
#endif
}

#endif

#ifdef Py_GIL_DISABLED
#error "commtrace does not support free-threaded Python"
#endif

static int copyDirectly(void* context, void* to, const void* from, size_t size) {
  (void)context;
  memcpy(to, from, size);
  return 1;
}

static inline Frame* innermostOf(const PyThreadState* thread, CommtraceCopy copy, void* context) {
#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030D0000
  _PyCFrame link;
  return thread->cframe && copy(context, &link, thread->cframe, sizeof(link)) ? link.current_frame : NULL;
#else
  (void)copy;
  (void)context;
#if PY_VERSION_HEX >= 0x030D0000
  return thread->current_frame;
#else
  return thread->frame;
#endif
#endif
}

static inline Frame* firstWithCode(Frame* frame) {
  while (__builtin_expect(frame && !codeOf(frame), 0)) {
    frame = callerOf(frame);
  }
  return frame;
}

static inline Frame* nextOf(const Frame* frame) { return firstWithCode(callerOf(frame)); }

static inline Frame* ownInnermost(void) {
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  return thread ? firstWithCode(innermostOf(thread, copyDirectly, NULL)) : NULL;
}

__attribute__((hot)) CommtraceStackKey commtraceStackKey(CommtraceStackKey known) {
  Frame* frame = ownInnermost();
  CommtraceStackKey key = {frame, 0};
  for (int depth = 0; frame && depth < kCommtraceMostFrames; ++depth, frame = nextOf(frame)) {
    if (frame == known.frame) {
      key.hash = mixHash(key.hash, known.hash);
      break;
    }
    key.hash = mixHash(key.hash, (uintptr_t)codeOf(frame) + ((uint64_t)offsetOf(frame) << 47));
  }
  return key;
}

size_t commtraceOwnFrames(CommtraceFrame frames[kCommtraceMostFrames]) {
  size_t count = 0;
  for (Frame* frame = ownInnermost(); frame && count < kCommtraceMostFrames; frame = nextOf(frame)) {
    frames[count++] = (CommtraceFrame){codeOf(frame), offsetOf(frame), frame};
  }
  return count;
}

__attribute__((hot)) PyObject* commtraceFrameLocal(void* frame, int depth, int slot) {
  for (; depth > 0; --depth) {
    frame = nextOf(frame);
  }
  PyObject* value = localOf(frame, slot);
  return value && PyCell_Check(value) ? PyCell_GET(value) : value;
}

void commtraceAllFrames(CommtraceCopy copy, CommtraceVisit visit, void* context) {
  // The bounds also end a walk that stale pointers have led into a cycle.
  enum { kMaxThreads = 1024 };
  PyThreadState thread;
  const PyThreadState* nextThread = PyInterpreterState_ThreadHead(PyInterpreterState_Main());
  for (int threads = 0; nextThread && threads < kMaxThreads; ++threads, nextThread = thread.next) {
    if (!copy(context, &thread, nextThread, sizeof(thread))) {
      return;
    }
    Frame frame;
    const Frame* next = innermostOf(&thread, copy, context);
    for (int depth = 0; next && depth < kCommtraceMostFrames; ++depth, next = callerOf(&frame)) {
      PyCodeObject code;
      if (!copy(context, &frame, next, sizeof(frame))) {
        break;
      }
      if (codeOf(&frame) && copy(context, &code, codeOf(&frame), sizeof(code)) &&
          ((PyObject*)&code)->ob_type == &PyCode_Type) {
        const CommtraceForeignFrame found = {idOf(&thread),     code.co_filename,    code.co_name,
                                             code.co_linetable, code.co_firstlineno, offsetOf(&frame)};
        visit(context, &found);
      }
    }
  }
}
