// What a session has learnt about the job's code and tensors. Guarded by the tracer's lock, except where a
// member says otherwise.
#pragma once

#include <deque>

#include "causes/layouts.h"
#include "causes/modules.h"
#include "causes/node_origins.h"
#include "causes/stacks.h"
#include "causes/tensor_ids.h"

namespace commtrace {

class Redistribution;
struct Refinement;

// One that can no longer be told from another is null.
struct Phases {
  void withhold(Id phase) {
    for (Id* own : {&forward, &backward, &recompute, &optimizer, &other}) {
      *own = *own == phase ? 0 : *own;
    }
  }

  Id forward, backward, recompute, optimizer, other;
};

struct CauseTables {
  CauseTables(const Lock& lock, Definitions& definitions)
      : phases{definitions.string(lock, "forward"), definitions.string(lock, "backward"),
               definitions.string(lock, "recompute"), definitions.string(lock, "optimizer"),
               definitions.string(lock, "other")} {}

  Phases phases;
  Stacks stacks;
  WordsMap<3, Id> contexts;
  WeakMap<std::shared_ptr<Refinement>> meshRefinements;
  Modules modules;
  NodeOrigins nodeOrigins;
  Layouts layouts;
  TensorIds tensorIds;
  std::deque<std::pair<int64_t, std::shared_ptr<Redistribution>>> compiledRedistributions;
};

}  // namespace commtrace
