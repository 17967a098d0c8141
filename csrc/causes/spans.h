// Stretches of a thread's time, whether or not it communicates in them: forward, backward, an optimizer's
// step, a garbage collection and the fetching of a batch. None of this runs any Python, because a collection
// can begin anywhere, and what Python raises inside one is lost.
#pragma once

#include <string>
#include <vector>

#include "journal/definitions.h"
#include "python/describer.h"
#include "python/frames.h"

namespace commtrace {

class Session;

// Finds the user's line, and a pipeline's stage, on the calling thread's stack. Guarded by the GIL.
class SpanSources {
 public:
  struct Source {
    Id line = 0;
    int stageDepth = -1;  // of a stage's method, whose first two arguments are the stage and the microbatch
  };

  // Both take the tracer's lock for a stack that they have to read.
  Source remembered(Session& session, const CommtraceStackKey& key);
  COMMTRACE_RARE Source read(Session& session) const;

  void releasePython();

  // As in a journal's header.
  std::vector<std::string> libraryRoots, packageRoots;
  std::vector<std::string> stageMethods;

 private:
  COMMTRACE_RARE Source learn(Session& session, uint64_t hash);
  bool isUsers(std::string_view file) const;

  FlatMap<uint64_t, Source> known_;
  std::vector<PyObject*> code_;  // kept alive, since the hashes are of its addresses
};

class Span {
 public:
  // Needs the GIL, and not the tracer's lock.
  COMMTRACE_APART void begin(Session& session, format::SpanKind kind, Id module = 0);
  // Only the first end of one that has begun counts.
  void end(const Lock& lock, Session& session) {
    if (open_) [[unlikely]] {
      write(lock, session);
    }
  }

 private:
  COMMTRACE_APART void write(const Lock& lock, Session& session);

  bool open_ = false;
  format::Span record_;
};

// A function for gc.callbacks.
py::object collectionCallback();

}  // namespace commtrace
