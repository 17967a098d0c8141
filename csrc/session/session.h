// What the tracer knows while at least one trace is open. Nested traces share it.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "journal/definitions.h"
#include "python/describer.h"
#include "session/recording.h"

namespace commtrace {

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
  // True if it was the last.
  bool close(const Lock& lock, const std::shared_ptr<Recording>& recording, format::State state,
             const std::string& message);

  // The layers above keep their state here, one object of each type, all added before the first `open`.
  template <class Part, class... Arguments>
  void addPart(Arguments&&... arguments) {
    parts_.at(slotOf<Part>) = std::make_shared<Part>(std::forward<Arguments>(arguments)...);
  }
  template <class Part>
  Part& part() const {
    return *static_cast<Part*>(parts_[slotOf<Part>].get());
  }

  // Runs the tracer's own work. A fault in it ends the tracing, and never the job.
  template <class Work>
  void guard(Work&& work) {
    // Even a C++ method of a group may run Python, which a subclass can override.
    const SignalsHeld held;
    try {
      work();
    } catch (const py::error_already_set&) {
      throw;  // the describer lets only the job's own exceptions through
    } catch (const std::exception& error) {
      stop(error.what());
    }
  }

  // Tells the reader of each open trace what is missing from it. Takes the tracer's lock itself.
  COMMTRACE_RARE void note(std::string_view text);

  // The name of a custom collective or its group, or a stand-in once new names would crowd out a journal's
  // records. Takes the tracer's lock itself.
  std::string_view admitName(std::string_view name);

  // Whether a call on meta or fake tensors counts just now, as it does in a fake world outside the compiler.
  COMMTRACE_RARE bool recordsMetaTensors();

  // Tells one session's entries in thread-local state from another's.
  const uint64_t serial;
  Describer describer;
  std::atomic<bool> observed{false};
  std::atomic<uint32_t> tracesOpened{0};
  // Calls whose future will report their end.
  const std::shared_ptr<std::atomic<int>> awaitedFutures = std::make_shared<std::atomic<int>>(0);

  // The rest is guarded by the tracer's lock.
  std::vector<std::shared_ptr<Recording>> recordings;
  Definitions definitions;

 private:
  // It has no destructor, so that neither exit nor fork runs a session's.
  union Held {
    constexpr Held() : session() {}
    ~Held() {}
    std::shared_ptr<Session> session;
  };

  COMMTRACE_RARE void stop(std::string_view reason);
  static void handleForks();

  static inline size_t slotsTaken_ = 0;
  template <class Part>
  static inline const size_t slotOf = slotsTaken_++;
  std::array<std::shared_ptr<void>, 8> parts_;
  const bool inFakeWorld_;

  static inline std::atomic<bool> active_{false};
  static Held held_;  // changed under both the GIL and the tracer's lock
};

}  // namespace commtrace
