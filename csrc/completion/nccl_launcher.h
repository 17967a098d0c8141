// Matches one thread's calls with the NCCL launches that carry them.
#pragma once

#include <c10/core/Device.h>

#include <memory>

#include "completion/launch.h"

namespace commtrace {

using Launches = c10::SmallVector<std::shared_ptr<Launch>, 1>;

class NcclLauncher {
 public:
  static NcclLauncher& ofThisThread();

  // The next thing that this thread gives to NCCL is this call. A `device` without an index is the one that
  // is current then.
  void expect(std::shared_ptr<Call> call, c10::Device device);
  // For calls that NCCL will not get after all.
  Calls takeUnlaunched();
  void forget(const Call& call);
  bool hasUnlaunched() const;

  // Between these two, the thread is in a function of the backend, and its launches stay open.
  void enterBackend() { ++backendDepth_; }
  Launches leaveBackend();

  // For the hooks. The last two return what `ncclFunction` does.
  void groupStarted() { ++groupDepth_; }
  void groupSimulated();
  int groupEnded(c10::function_ref<int()> ncclFunction);
  int enqueue(const void* communicator, void* stream, c10::function_ref<int()> ncclFunction);

 private:
  void assign(Session& session, const void* communicator, void* stream);
  int launchGrouped(c10::function_ref<int()> ncclFunction);
  Launches closeLaunched();

  Calls expected_;
  c10::Device device_ = c10::kCUDA;
  Launches grouped_, launched_;
  int groupDepth_ = 0, backendDepth_ = 0;
  // A communicator that does not block may launch later, but does so before the backend returns.
  bool inProgress_ = false;
};

}  // namespace commtrace
