#pragma once

namespace commtrace {

// Puts a kernel in front of every c10d and symm_mem operator that has none yet. It stays for good: removing
// one crashes threads that are calling it. Needs the GIL.
void interceptCollectives();

}  // namespace commtrace
