// Tells a further call of step(), on another part of the parameters, from the next training step.
#pragma once

#include <Python.h>

#include <cstdint>
#include <unordered_set>

namespace commtrace {

class OptimizerParts {
 public:
  // To be told of each step() that has returned. It continues the one before if it is the same optimizer's,
  // has other parameters, and no autograd node was made since. Needs the GIL, and runs no Python.
  // `weak` is its weak reference, which the traces hold. A new optimizer may get a dead one's address.
  bool continuesStep(PyObject* optimizer, const PyObject* weak);

 private:
  // Addresses are only compared. A parameter group is known by its first parameter.
  const void* optimizer_ = nullptr;
  std::unordered_set<const void*> groupsStepped_;
  uint64_t nextNode_ = 0;
};

}  // namespace commtrace
