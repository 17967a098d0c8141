// Puts the layers together: what happens when a trace begins and when it ends. All three need the GIL.
#pragma once

#include "session/session.h"

namespace commtrace {

std::shared_ptr<Session> makeSession(py::object describer);
std::shared_ptr<Recording> openTrace(Session& session, int descriptor, JournalOptions options, bool observed);
void closeTrace(Session& session, const std::shared_ptr<Recording>& recording, format::State state,
                const std::string& message);

}  // namespace commtrace
