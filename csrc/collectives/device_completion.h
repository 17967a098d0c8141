// Follows calls that a backend such as NCCL queues on a device. Their futures complete at the enqueue, and
// wait() holds only a stream, so the times come from marks in the caller's streams.
#pragma once

#include "collectives/device.h"
#include "collectives/traced_work.h"

namespace commtrace {

class DeviceLaunch {
 public:
  // To be made just before the backend gets the call.
  COMMTRACE_APART DeviceLaunch(Session& session, const Message& message, const Call& call);

  // Returns the Work to hand to the caller.
  COMMTRACE_APART c10::intrusive_ptr<c10d::Work> follow(const std::shared_ptr<Call>& call,
                                                        c10::intrusive_ptr<c10d::Work> work);

 private:
  std::shared_ptr<Device> device_;
  std::shared_ptr<Mark> entered_;
  uint64_t lane_;
  bool isP2P_;
};

// Between these two, a backend only collects this thread's calls. It launches them together at the end, which
// is no operator, and returns one Work for them all.
void beginBatch();
c10::intrusive_ptr<c10d::Work> endBatch(c10::function_ref<c10::intrusive_ptr<c10d::Work>()> launch);

}  // namespace commtrace
