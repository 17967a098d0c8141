#pragma once

namespace commtrace {

// Puts a kernel in front of every c10d operator, for good: removing one crashes threads that are calling it.
void interceptCollectives();

}  // namespace commtrace
