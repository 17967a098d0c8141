// What happens seldom enough for Python to describe it each time, as an event in the journal.
#pragma once

#include "python/describer.h"

namespace commtrace {

class Session;

// Calls a function that makes a process group through `plain`, and reports both its beginning and its end.
PyObject* callGroupCreation(vectorcallfunc plain, PyObject* function, PyObject* const* arguments,
                            size_t count, PyObject* keywords);

// FSDP2 is about to reduce the gradients of this list of parameters. Python hears of it only if they are not
// those of the same unit's last reduction. Needs the GIL.
COMMTRACE_APART void noteReducedParameters(Session& session, PyObject* parameters);

}  // namespace commtrace
