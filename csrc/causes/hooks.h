// Follows calls of a few Python functions by swapping the C pointer that CPython calls them
// through. The function object stays the same and no frame is added, so Dynamo, FX and tracebacks see
// nothing. CPython skips that pointer for a plain call from Python, so each must be one that torch calls from
// C or with *args.
#pragma once

#include "python/describer.h"

namespace commtrace {

enum class Hook {
  ModuleCall,      // Module._call_impl
  OptimizerStep,   // an optimizer's own step(), inside torch's wrapper
  Priming,         // a function that steps an optimizer only to create its state
  Recompute,       // the backward of a reentrant checkpoint
  NodeForward,     // the forward of an autograd function that redistributes in backward
  MeshInit,        // DeviceMesh.__init__
  SpmdTransition,  // a function of spmd_types that takes a tensor from one type to another
  Fetch,           // a DataLoader's __iter__, or its iterator's __next__
  GroupCreation,   // a function that makes a process group, inside its decorators
  Reduction,       // FSDP2's reduction of a unit's gradients, inside its decorator
  SelfTest,        // any function, which then returns True without running
};

// Both need the GIL.
void hookFunction(py::handle function, Hook hook);
void unhookFunction(py::handle function);

}  // namespace commtrace
