#include "interception/custom.h"

#include <torch/library.h>

#include "collectives/call.h"
#include "groups/groups.h"
#include "param_comms.h"
#include "session/session.h"

namespace commtrace {
namespace {

Payload payloadOf(int64_t numel, int64_t elementSize, const int64_t* splits, size_t splitCount) {
  Payload payload{numel, numel * elementSize, std::nullopt};
  if (splitCount > 0) {
    payload.splits.emplace(splits, splits + splitCount);
  }
  return payload;
}

void* beginCustom(const detail::Tag* tag) {
  const auto session = Session::current();
  if (!session) {
    return nullptr;
  }
  Call* call = nullptr;
  session->guard([&] {
    Message message;
    message.isCustom = true;
    message.operatorName = session->admitName(tag->name);
    if (tag->dtype >= 0 && tag->dtype < static_cast<int64_t>(c10::ScalarType::Undefined)) {
      message.dtype = static_cast<c10::ScalarType>(tag->dtype);
    }
    message.in = payloadOf(tag->inNumel, message.elementSize(), tag->inSplits, tag->inSplitCount);
    message.out = payloadOf(tag->outNumel, message.elementSize(), tag->outSplits, tag->outSplitCount);
    const CallStack stack(*session);
    const auto processGroup = resolveGroup(tag->groupName);
    auto group = processGroup
                     ? session->part<Groups>().find(*session, *processGroup, stack.runsPython())
                     : session->part<Groups>().foreign(
                           *session, std::string(session->admitName(tag->groupName)), tag->groupDescription);
    call = new Call(*session, stack, message, std::move(group), processGroup.get(), tag->seq);
  });
  return call;
}

void endCustom(void* handle, bool failed) {
  const std::unique_ptr<Call> call(static_cast<Call*>(handle));
  if (failed) {
    call->threw("an exception ended the block", /*tookPart=*/true);
  } else {
    call->returned(/*over=*/true);
  }
}

int groupSizeOf(const char* name) {
  const auto group = resolveGroup(name);
  return group ? group->getSize() : -1;
}

}  // namespace

void offerTracerToExtensions() {
  static const detail::Tracer tracer{beginCustom, endCustom, groupSizeOf};
  auto* library = new torch::Library(torch::Library::FRAGMENT, "commtrace", std::nullopt, __FILE__, __LINE__);
  library->def(
      c10::str(detail::kTracerOperator, "(int address=", reinterpret_cast<intptr_t>(&tracer), ") -> ()")
          .c_str());
}

}  // namespace commtrace
