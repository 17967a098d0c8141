// The path of each module that has been met, and the module that owns each parameter.
#pragma once

#include <unordered_map>
#include <vector>

#include "journal/definitions.h"
#include "python/weak_map.h"

namespace commtrace {

struct ModuleInfo {
  Id path = 0;        // null if its root does not list it, and it counts as whichever module calls it
  uint64_t root = 0;  // 0 for one that is passed over, such as a graph that the compiler made
  const void* dataParallel = nullptr;  // the DistributedDataParallel that it is in
  Id lastCallSite = 0;
  int bucketsReduced = 0;  // since its last forward
};

class Modules {
 public:
  // Needs the GIL, and takes over `weak`.
  void name(const Lock&, PyObject* module, PyObject* weak, ModuleInfo info,
            const std::vector<const void*>& parameters) {
    if (const ModuleInfo* known = modules_.find(module)) {
      info.lastCallSite = known->lastCallSite;
    }
    modules_.insert(module, weak, info);
    for (const void* parameter : parameters) {
      owners_[parameter] = module;
    }
    if (owners_.size() >= sweepAt_) {
      std::erase_if(owners_, [&](const auto& pair) { return modules_.find(pair.second) == nullptr; });
      sweepAt_ = 2 * owners_.size() + 1024;
    }
  }

  // Needs the GIL.
  ModuleInfo* find(const Lock&, PyObject* module) { return modules_.find(module); }

  ModuleInfo* peek(const Lock&, const void* module) { return modules_.peek(module); }

  ModuleInfo* ownerOf(const Lock&, const void* parameter) {
    const auto found = owners_.find(parameter);
    return found == owners_.end() ? nullptr : modules_.peek(found->second);
  }

  void releasePython(const Lock&) { modules_.clear(); }

 private:
  WeakMap<ModuleInfo> modules_;
  // By plain address: torch.utils.swap_tensors refuses a tensor that has a weak reference.
  std::unordered_map<const void*, PyObject*> owners_;
  size_t sweepAt_ = 1024;
};

}  // namespace commtrace
