#include "collectives/future_waits.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <condition_variable>

#include "device/imports.h"
#include "session/session.h"

namespace commtrace {
namespace {

using Reduction = FutureWaits::Reduction;

// Only if no backward pass is seen to end.
constexpr size_t kMostReductions = 4096;

// The backward pass whose last callbacks this thread has begun, if DDP communicated in it.
thread_local int finishingTask = -1;

void (*plainSleep)(std::condition_variable*, std::unique_lock<std::mutex>*) = nullptr;

void reachedReducer(int graphTask) {
  if (const auto session = Session::current()) {
    finishingTask = graphTask;
    const Lock lock;
    const int64_t time = now();
    for (Reduction& reduction : session->part<FutureWaits>().reductions) {
      reduction.reached = time;
    }
  }
}

// The one that a thread sleeps for on `condition`, or null.
const Reduction* awaitedReduction(const Lock&, const FutureWaits& waits, const void* condition) {
  const auto& all = waits.reductions;
  const Reduction* oldest = nullptr;
  for (const Reduction& reduction : all) {
    if (reduction.call->endTime() == 0) {
      if (reinterpret_cast<uintptr_t>(condition) - reduction.future < sizeof(c10::ivalue::Future)) {
        return &reduction;
      }
      oldest = oldest ? oldest : &reduction;
    }
  }
  // A communication hook gives the reducer another future, which ends after the call's.
  return oldest ? oldest : all.empty() ? nullptr : &all.back();
}

COMMTRACE_APART void sleepInReducer(Session& session, std::condition_variable* condition,
                                    std::unique_lock<std::mutex>* held) {
  FutureWaits& waits = session.part<FutureWaits>();
  Calls awaited;
  if (const Lock lock; const Reduction* reduction = awaitedReduction(lock, waits, condition)) {
    awaited.push_back(reduction->call);
  }
  TimedWait wait(awaited);
  plainSleep(condition, held);
  const int64_t ended = wait.end();
  const Lock lock;
  bool isLater = false;
  for (Reduction& reduction : waits.reductions) {
    reduction.reached = isLater && !reduction.waited ? ended : reduction.reached;
    if (!awaited.empty() && reduction.call == awaited.front()) {
      reduction.reached = reduction.waited ? reduction.reached : wait.began();
      reduction.waited = isLater = true;
    }
  }
}

// The caller holds the future's mutex, which nobody takes under the tracer's lock.
void hookedSleep(std::condition_variable* condition, std::unique_lock<std::mutex>* held) {
  const bool inReducer = finishingTask >= 0 && finishingTask == torch::autograd::get_current_graph_task_id();
  if (const auto session = inReducer ? Session::current() : nullptr) {
    return sleepInReducer(*session, condition, held);
  }
  plainSleep(condition, held);
}

}  // namespace

void hookSleeps() {
  // std::condition_variable::wait(std::unique_lock<std::mutex>&)
  constexpr const char* kSymbol = "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE";
  Imports("libtorch_cpu.so").redirect(kSymbol, plainSleep, hookedSleep);
}

void futureTaken(const Calls& calls, const c10::ivalue::Future& future) {
  const int graphTask = torch::autograd::get_current_graph_task_id();
  const auto session = graphTask >= 0 && plainSleep != nullptr ? Session::current() : nullptr;
  if (!session) {
    return;
  }
  bool isFirst = false;
  {
    const Lock lock;
    FutureWaits& waits = session->part<FutureWaits>();
    if (calls.front()->cause() != waits.ddp || waits.reductions.size() >= kMostReductions) {
      return;
    }
    for (const auto& call : calls) {
      waits.reductions.push_back({call, reinterpret_cast<uintptr_t>(&future)});
    }
    isFirst = std::exchange(waits.lastGraphTask, graphTask) != graphTask;
  }
  if (!torch::autograd::get_current_node()) {
    // In a static graph's first step, one callback both issues the calls and waits for them.
    reachedReducer(graphTask);
  } else if (isFirst) {
    // The reducer queues its own after its last bucket, so this one runs just before it.
    torch::autograd::Engine::get_default_engine().queue_callback([graphTask] { reachedReducer(graphTask); });
  }
}

void endReducerWaits(Session& session) {
  std::vector<Reduction> reductions;
  {
    const Lock lock;
    reductions.swap(session.part<FutureWaits>().reductions);
    session.part<FutureWaits>().lastGraphTask = -1;
  }
  // Those that the reducer did not sleep for had ended when it came to them.
  int64_t next = reductions.empty() ? 0 : now();
  for (auto reduction = reductions.rbegin(); reduction != reductions.rend(); ++reduction) {
    Call& call = *reduction->call;
    if (reduction->reached != 0 && !reduction->waited) {
      next = std::max(reduction->reached, std::min(call.endTime(), next));
      call.passed(next);
    } else if (reduction->waited) {
      next = reduction->reached;
    }
  }
}

TimedWait::TimedWait(const Calls& calls) : calls_(calls), finishingTask_(std::exchange(finishingTask, -1)) {
  for (const auto& call : calls_) {
    call->waitBegan(began_);
  }
}

int64_t TimedWait::end() {
  if (ended_ == 0) {
    ended_ = now();
    finishingTask = finishingTask_;
    for (const auto& call : calls_) {
      call->waitEnded(began_, ended_);
    }
  }
  return ended_;
}

}  // namespace commtrace
