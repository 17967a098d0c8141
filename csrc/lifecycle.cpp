#include "lifecycle.h"

#include <thread>

#include "causes/cause_tables.h"
#include "collectives/future_waits.h"
#include "collectives/traced_work.h"
#include "completion/nccl_hooks.h"
#include "completion/stream_waits.h"
#include "graphs/graphs.h"
#include "interception/interception.h"
#include "replays/graph_hooks.h"

namespace commtrace {
namespace {

void hookCudaAndNccl() {
  const Imports torchCuda(cuda::kLibrary);
  hookGraphs(torchCuda);
  if (wantsDeviceTimes()) {
    hookNccl(torchCuda);
  }
  if (isNcclHooked()) {
    hookEvents(torchCuda);
    hookEvents(Imports("libc10_cuda.so"));
    hookEvents(Imports("libtorch_python.so"));
  }
}

void awaitLastEnds(Session& session, bool awaitDevices) {
  // A thread that waits on a future wakes just before the future's callbacks run. Without this pause, the
  // last call before the end of a trace could stay pending.
  const int64_t deadline = now() + 20'000'000;
  while (*session.awaitedFutures > 0 && now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  // The host runs ahead of a device, and a job need not wait for its last calls.
  constexpr int64_t kPatience = 2'000'000'000;
  for (const auto& device : session.part<Devices>().all()) {
    device->catchUp(awaitDevices ? kPatience : 0);
  }
}

}  // namespace

std::shared_ptr<Session> makeSession(py::object describer) {
  auto session = std::make_shared<Session>(std::move(describer));
  session->addPart<CauseTables>(Lock(), session->definitions);
  session->addPart<Devices>();
  session->addPart<FutureWaits>(Lock(), session->definitions);
  session->addPart<Graphs>();
  session->addPart<Groups>();
  session->addPart<Sites>();
  session->addPart<StreamWaits>();
  return session;
}

std::shared_ptr<Recording> openTrace(Session& session, int descriptor, JournalOptions options,
                                     bool observed) {
  interceptCollectives();
  [[maybe_unused]] static const bool once = (hookCudaAndNccl(), hookSleeps(), true);
  return session.open(descriptor, std::move(options), observed);
}

void closeTrace(Session& session, const std::shared_ptr<Recording>& recording, format::State state,
                const std::string& message) {
  // After an exception, the job may only not have come to its waits.
  const bool endedWell = state == format::State::Closed;
  {
    const py::gil_scoped_release released;
    // An observed trace ends in the middle of a job, which must not be held up.
    awaitLastEnds(session, /*awaitDevices=*/endedWell && !recording->observed);
    recording->heartbeat.reset();
  }
  auto& causes = session.part<CauseTables>();
  bool last = false;
  {
    const Lock lock;
    if (endedWell) {
      abandonUnusedWorks(lock, *recording);
    }
    last = session.close(lock, recording, state, message);
    if (last) {
      causes.modules.releasePython(lock);
      causes.refinementsByObject.clear();
    }
  }
  if (last) {
    causes.layouts.releasePython();
    causes.spanSources.releasePython();
    causes.reducedParameters.clear();
    session.part<FutureWaits>().byPythonFuture.clear();
    session.describer.detach();
  }
  const py::gil_scoped_release released;
  if (last) {
    session.part<Devices>().stop();
  }
}

}  // namespace commtrace
