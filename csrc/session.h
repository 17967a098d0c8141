// What the tracer knows while at least one trace is open. Nested traces share it.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "causes/layouts.h"
#include "causes/modules.h"
#include "causes/stacks.h"
#include "causes/tensor_ids.h"
#include "causes/timeline.h"
#include "collectives/groups.h"
#include "collectives/sites.h"
#include "device/stream_waits.h"
#include "graphs/graphs.h"
#include "journal/definitions.h"
#include "python/describer.h"
#include "recording.h"

namespace commtrace {

class Redistribution;
struct Refinement;

struct Phases {
  Id forward, backward, recompute, optimizer, other;
};

class Session : public std::enable_shared_from_this<Session> {
 public:
  // The one test that a collective pays for while nothing is traced.
  static bool active() { return active_.load(std::memory_order_relaxed); }
  // Null while nothing is traced.
  static std::shared_ptr<Session> current() { return active() ? (Lock(), held_.session) : nullptr; }
  // The same, and cheaper, for a thread that holds the GIL.
  static std::shared_ptr<Session> currentUnderGil() { return held_.session; }

  // These need the GIL. The session is current from its first `open` to its last `close`.
  explicit Session(py::object describer);
  std::shared_ptr<Recording> open(int descriptor, JournalOptions options, bool observed);
  void close(const std::shared_ptr<Recording>& recording, format::State state, const std::string& message);

  // Runs the tracer's own work. A fault in it ends the tracing, and never the job.
  template <class Work>
  void guard(Work&& work) {
    try {
      work();
    } catch (const py::error_already_set&) {
      throw;  // the describer lets only the job's own exceptions through
    } catch (const std::exception& error) {
      stop(error.what());
    }
  }

  // `optimizer` is the weak reference of one that has stepped, or null for commtrace.step().
  COMMTRACE_APART void endStep(const Lock& lock, const PyObject* optimizer);
  // Tells the reader of each open trace what is missing from it. Takes the tracer's lock itself.
  COMMTRACE_RARE void note(std::string_view text);

  // Tells one session's entries in thread-local state from another's.
  const uint64_t serial;
  Describer describer;
  std::atomic<bool> observed{false};
  std::atomic<uint32_t> tracesOpened{0};
  // Calls whose future will report their end.
  const std::shared_ptr<std::atomic<int>> awaitedFutures = std::make_shared<std::atomic<int>>(0);
  Devices devices;

  // The rest is guarded by the tracer's lock.
  std::vector<std::shared_ptr<Recording>> recordings;
  Definitions definitions;
  Phases phases{};
  Groups groups;
  Sites sites;
  Stacks stacks;
  WordsMap<3, Id> contexts;
  WeakMap<std::shared_ptr<Refinement>> meshRefinements;
  Modules modules;
  Timelines timelines;
  Layouts layouts;
  TensorIds tensorIds;
  Graphs graphs;
  StreamWaits streamWaits;
  std::deque<std::pair<int64_t, std::shared_ptr<Redistribution>>> compiledRedistributions;

 private:
  // It has no destructor, so that neither exit nor fork runs a session's.
  union Held {
    constexpr Held() : session() {}
    ~Held() {}
    std::shared_ptr<Session> session;
  };

  COMMTRACE_RARE void stop(std::string_view reason);
  void settle(bool awaitDevices);
  static void handleForks();

  static inline std::atomic<bool> active_{false};
  static Held held_;  // changed under both the GIL and the tracer's lock
};

}  // namespace commtrace
