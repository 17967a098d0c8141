#include "completion/host_completion.h"

#include <sys/resource.h>

#include <cstring>
#include <typeindex>
#include <unordered_set>

#include "session/session.h"

namespace commtrace {
namespace {

int64_t timesThisThreadSlept() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

// For a Work without a future, whose end shows only when somebody waits for it.
class SeenByWaiting final : public Completion {
 public:
  // `work` outlives this: both belong to the same wrapper.
  SeenByWaiting(std::shared_ptr<Call> call, c10d::Work& work, bool fromAnySource)
      : call_(std::move(call)), work_(work), fromAnySource_(fromAnySource) {}

  void beforeWait() override { sleeps_ = timesThisThreadSlept(); }

  void afterWait(int64_t began, int64_t ended) override {
    // A wait that never slept came after the end. It still pins the end down if it followed the call at once.
    constexpr int64_t kAtOnce = 100'000;
    finish(ended, began - call_->returnTime() < kAtOnce || timesThisThreadSlept() != sleeps_);
  }

  void waitFailed(std::string_view error) override { call_->failed(error); }

  void seenComplete() override {
    if (const std::exception_ptr error = work_.exception()) {
      call_->failed(messageOf(error));
    } else {
      finish(now(), false);
    }
  }

 private:
  void finish(int64_t time, bool exact) {
    if (fromAnySource_) {
      try {
        call_->sourceFound(work_.sourceRank());
      } catch (const std::exception&) {
        // The backend does not say, so the peer stays null.
      }
    }
    call_->done(time, exact);
  }

  std::shared_ptr<Call> call_;
  c10d::Work& work_;
  bool fromAnySource_;
  std::atomic<int64_t> sleeps_{0};
};

// Asking costs an exception where there is none, so each type of Work is refused only once.
c10::intrusive_ptr<c10::ivalue::Future> futureOf(c10d::Work& work) {
  static auto& withoutFuture = *new std::unordered_set<std::type_index>;
  if (const Lock lock; withoutFuture.contains(typeid(work))) {
    return {};
  }
  try {
    return work.getFuture();
  } catch (const std::exception&) {
    const Lock lock;
    withoutFuture.insert(typeid(work));
    return {};
  }
}

// Callers test for this type, so it must not be hidden. It is complete from the start.
bool isFakeWork(const c10d::Work& work) {
  static std::atomic<const std::type_info*> fake{nullptr};
  if (&typeid(work) == fake.load(std::memory_order_relaxed)) [[likely]] {
    return true;
  }
  return std::strstr(typeid(work).name(), "FakeWork") != nullptr && (fake = &typeid(work));
}

COMMTRACE_APART c10::intrusive_ptr<c10d::Work> followUnfinished(Session& session,
                                                                const std::shared_ptr<Call>& call,
                                                                bool fromAnySource,
                                                                c10::intrusive_ptr<c10d::Work> work) {
  const auto future = fromAnySource ? nullptr : futureOf(*work);
  if (!future) {
    auto completion = std::make_unique<SeenByWaiting>(call, *work, fromAnySource);
    return traceWork(std::move(work), {call}, std::move(completion));
  }
  ++*session.awaitedFutures;
  future->addCallback(
      [call, awaited = session.awaitedFutures](c10::ivalue::Future& finished) {
        if (finished.hasError()) {
          call->failed(messageOf(finished.exception_ptr()));
        } else {
          call->done(now(), true);
        }
        --*awaited;
      },
      /*uses_future=*/false);
  return traceWork(std::move(work), {call}, std::make_unique<Completion>());
}

}  // namespace

c10::intrusive_ptr<c10d::Work> followOnHost(Session& session, const std::shared_ptr<Call>& call,
                                            bool fromAnySource, c10::intrusive_ptr<c10d::Work> work) {
  const bool over = !work || isFakeWork(*work);
  call->returned(over);
  return over ? std::move(work) : followUnfinished(session, call, fromAnySource, std::move(work));
}

}  // namespace commtrace
