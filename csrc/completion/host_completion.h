#pragma once

#include "collectives/traced_work.h"

namespace commtrace {

// Follows a call that runs on the host, as Gloo's do, and returns the Work to hand to the caller.
c10::intrusive_ptr<c10d::Work> followOnHost(Session& session, const std::shared_ptr<Call>& call,
                                            bool fromAnySource, c10::intrusive_ptr<c10d::Work> work);

}  // namespace commtrace
