#include "collectives/traced_work.h"

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <unordered_set>

#include "collectives/future_waits.h"

namespace commtrace {
namespace {

// The calls of each Work that nobody has waited on, polled or taken a future from yet.
std::unordered_set<const Calls*>& unusedWorks() {
  static auto* const works = new std::unordered_set<const Calls*>;
  return *works;
}

class TracedWork final : public c10d::Work {
 public:
  TracedWork(c10::intrusive_ptr<Work> inner, Calls calls, std::unique_ptr<Completion> completion)
      : Work(-1, inner->retrieveOpType()),
        inner_(std::move(inner)),
        calls_(std::move(calls)),
        completion_(std::move(completion)) {
    const Lock lock;
    unusedWorks().insert(&calls_);
  }

  ~TracedWork() override {
    completion_->dropped();
    if (!used_) {
      const Lock lock;
      unusedWorks().erase(&calls_);
      for (const auto& call : calls_) {
        call->abandoned(lock, nullptr);
      }
    }
  }

  bool wait(std::chrono::milliseconds timeout) override {
    return timed([&] { return inner_->wait(timeout); });
  }

  // On the host this does not wait, and on a device it does what wait() does.
  void synchronize() override {
    if (calls_.front()->site().runsOnDevice) {
      timed([&] { return inner_->synchronize(), true; });
    } else {
      inner_->synchronize();
      leaveRegistry();
    }
  }

  bool isCompleted() override {
    const bool completed = use().isCompleted();
    if (completed) {
      completion_->seenComplete();
    }
    return completed;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = use().getFuture();
    if (future) {
      futureTaken(calls_, *future);
    }
    return future;
  }

  const Calls& calls() const { return calls_; }

  void blockCurrentStream() override { use().blockCurrentStream(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override { return use().getFutureResult(); }
  void abort() override { use().abort(); }
  bool isSuccess() const override { return inner_->isSuccess(); }
  std::exception_ptr exception() const override { return inner_->exception(); }
  int sourceRank() const override { return inner_->sourceRank(); }
  std::vector<at::Tensor> result() override { return inner_->result(); }
  float getDuration() const override { return inner_->getDuration(); }
  uint64_t getSequencenumber() const override { return inner_->getSequencenumber(); }
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  std::chrono::milliseconds getTimeout() const override { return inner_->getTimeout(); }
#endif
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 15
  uint64_t getCompletionKey() const override { return inner_->getCompletionKey(); }
#endif
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
  bool hasFutureResult() const override { return inner_->hasFutureResult(); }
#endif

 private:
  Work& use() {
    if (!used_.exchange(true)) {
      const Lock lock;
      unusedWorks().erase(&calls_);
    }
    return *inner_;
  }

  template <class Wait>
  bool timed(Wait&& wait) {
    use();
    TimedWait timing(calls_);
    completion_->beforeWait();
    bool succeeded = false;
    try {
      succeeded = wait();
    } catch (const std::exception&) {
      timing.end();
      completion_->waitFailed(messageOf(std::current_exception()));
      throw;
    }
    const int64_t ended = timing.end();
    if (succeeded) {
      completion_->afterWait(timing.began(), ended);
    } else {
      completion_->waitFailed("the wait was aborted");
    }
    leaveRegistry();
    return succeeded;
  }

  // The inner Work removes itself from torch's registry, but what was registered is this one.
  void leaveRegistry() {
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::unregister_work(c10::intrusive_ptr<Work>::reclaim_copy(this));
    }
  }

  c10::intrusive_ptr<Work> inner_;
  Calls calls_;
  std::unique_ptr<Completion> completion_;
  std::atomic<bool> used_{false};
};

}  // namespace

c10::intrusive_ptr<c10d::Work> traceWork(c10::intrusive_ptr<c10d::Work> inner, Calls calls,
                                         std::unique_ptr<Completion> completion) {
  return c10::make_intrusive<TracedWork>(std::move(inner), std::move(calls), std::move(completion));
}

Calls callsOf(const c10d::Work& work) {
  const auto* traced = dynamic_cast<const TracedWork*>(&work);
  return traced ? traced->calls() : Calls();
}

void abandonUnusedWorks(const Lock& lock, const Recording& ending) {
  for (const Calls* calls : unusedWorks()) {
    for (const auto& call : *calls) {
      call->abandoned(lock, &ending);
    }
  }
}

std::string messageOf(const std::exception_ptr& error) {
  try {
    if (error) {
      std::rethrow_exception(error);
    }
  } catch (const c10::Error& torchError) {
    return torchError.what_without_backtrace();
  } catch (const std::exception& otherError) {
    return otherError.what();
  } catch (...) {
    return "an exception of unknown type";
  }
  return "an unknown error";
}

}  // namespace commtrace
