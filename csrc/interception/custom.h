#pragma once

namespace commtrace {

// Lets the macros of param_comms.h, in any extension, find the tracer.
void offerTracerToExtensions();

}  // namespace commtrace
