// What a session has learnt about the job's code and tensors. Guarded by the tracer's lock, except where a
// member says otherwise.
#pragma once

#include <deque>

#include "causes/layouts.h"
#include "causes/modules.h"
#include "causes/node_origins.h"
#include "causes/optimizer_parts.h"
#include "causes/spans.h"
#include "causes/stacks.h"
#include "causes/tensor_ids.h"

namespace commtrace {

class Redistribution;
struct Refinement;

struct Phases {
  Id forward, backward, recompute, optimizer;
  Id other;  // null where a missing hook could hide one of the rest
};

struct CauseTables {
  CauseTables(const Lock& lock, Definitions& definitions)
      : phases{definitions.string(lock, "forward"), definitions.string(lock, "backward"),
               definitions.string(lock, "recompute"), definitions.string(lock, "optimizer"),
               definitions.string(lock, "other")} {}

  Phases phases;
  Stacks stacks;
  WordsMap<3, Id> contexts;
  WeakMap<std::shared_ptr<Refinement>> refinementsByObject;
  Modules modules;
  NodeOrigins nodeOrigins;
  OptimizerParts optimizerParts;
  Layouts layouts;
  TensorIds tensorIds;
  SpanSources spanSources;
  WeakMap<uint64_t> reducedParameters;  // a hash for each unit of FSDP2's; guarded by the GIL
  std::deque<std::pair<int64_t, std::shared_ptr<Redistribution>>> compiledRedistributions;
};

}  // namespace commtrace
