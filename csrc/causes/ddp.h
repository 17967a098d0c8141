// The calls of DistributedDataParallel's C++ reducer. They have no Python frame, and on a GPU no Python
// thread either, so they cannot be left to commtrace.capture.causes.ddp with the rest of DDP's.
#pragma once

#include <c10/core/ScalarType.h>

#include "causes/cause.h"

namespace commtrace {

// Fills in the cause of a collective that no Python frame explains, and says whether the reducer made it.
COMMTRACE_APART bool explainReducerCall(const Lock& lock, Session& session, const RunningNode& node,
                                        std::optional<c10::ScalarType> dtype, Cause& cause);

}  // namespace commtrace
