#pragma once

#include <string>

namespace commtrace {

// Every thread's Python stack, as the journal stores it. It works while another thread holds the GIL, and
// cannot crash on threads that are running: it only ever reads copies that the kernel has made.
std::string readThreadStacks();

}  // namespace commtrace
