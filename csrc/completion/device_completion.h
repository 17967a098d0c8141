// Follows calls that a backend such as NCCL queues on a device. Their futures complete at the enqueue, and
// wait() holds only a stream, so the times come from marks in the streams.
#pragma once

#include "collectives/traced_work.h"
#include "completion/launch.h"

namespace commtrace {

class DeviceCall {
 public:
  // To be made just before the backend gets the call, which must then be followed or have thrown.
  COMMTRACE_APART DeviceCall(Session& session, const Message& message, const std::shared_ptr<Call>& call);

  // Returns the Work to hand to the caller.
  COMMTRACE_APART WorkPointer follow(const std::shared_ptr<Call>& call, WorkPointer work);
  COMMTRACE_RARE void threw(const std::shared_ptr<Call>& call, std::string_view error, bool tookPart);

 private:
  WorkPointer followUnseen(const std::shared_ptr<Call>& call, WorkPointer work);

  const bool isP2P_, isAsync_;
  std::shared_ptr<Device> device_;
  // Where NCCL's launches are not seen, the call is timed in the caller's stream.
  std::shared_ptr<Launch> inCallersStream_;
};

// Between these two, a backend only collects this thread's calls. It launches them together at the end, which
// is no operator, and returns one Work for them all.
void beginBatch();
WorkPointer endBatch(c10::function_ref<WorkPointer()> launch);

}  // namespace commtrace
