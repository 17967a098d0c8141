#pragma once

#include <cstdint>
#include <string>

#include "base/hot_path.h"

namespace commtrace {

// What the autograd engine is running on this thread. Asking torch can take the GIL, so this is read before
// the tracer's lock is taken.
struct RunningNode {
  RunningNode();

  bool inBackward() const { return graphTask >= 0; }

  int graphTask;
  // False outside backward, and in the callbacks that follow its last node.
  bool exists = false;
  std::string name;
  uint64_t thread = 0;
  uint64_t sequence = 0;
  // Whose gradient the node accumulates, if it does. Such nodes have no place in the forward order.
  const void* parameter = nullptr;

 private:
  COMMTRACE_APART void readNode();
};

}  // namespace commtrace
