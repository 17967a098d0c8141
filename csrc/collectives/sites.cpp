#include "collectives/sites.h"

#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>

#include "session.h"

namespace commtrace {
namespace {

const char* reduceOpName(int reduceOp) {
  constexpr const char* kNames[] = {"sum",  "avg", "product", "min",       "max",
                                    "band", "bor", "bxor",    "premul_sum"};
  return reduceOp >= 0 && reduceOp < std::ssize(kNames) ? kNames[reduceOp] : nullptr;
}

}  // namespace

std::string dtypeName(c10::ScalarType dtype) { return torch::getTHPDtype(dtype)->name; }

Site Sites::find(Session& session, const Message& message, const Group& group,
                 c10d::ProcessGroup* processGroup, std::optional<Id> meshDimension,
                 LastAnswer<8, Site>& last) {
  std::array<int64_t, 8> key{
      0,
      0,
      group.id,
      static_cast<int64_t>(message.op),
      message.dtype ? static_cast<int64_t>(*message.dtype) : -1,
      message.reduceOp,
      message.isAsync,
      message.device ? static_cast<int64_t>(std::hash<c10::Device>{}(*message.device)) : -1};
  {
    const Lock lock;
    // An operator's name has one address for good, and a custom collective's has not.
    key[0] = message.isCustom ? session.definitions.string(lock, message.operatorName)
                              : reinterpret_cast<intptr_t>(message.operatorName.data());
    key[1] = meshDimension.value_or(group.dimension);
    if (last.key == key) {
      return last.value;
    }
    if (const auto found = sites_.find(bytesOf(key)); found != sites_.end()) {
      last = {key, found->second};
      return found->second;
    }
  }
  const std::string backend =
      processGroup && message.device ? backendNameOf(*processGroup, message.device->type()) : "";
  Site site;
  site.tagsProfilerItself = backend == "nccl" || backend == "xccl";
  site.runsOnDevice = !backend.empty() && !message.device->is_cpu() && backend != "gloo" &&
                      backend != "mpi" && backend != "fake";

  const Lock lock;
  const auto text = [&](const std::string& value) { return session.definitions.string(lock, value); };
  const char* reduceOp = reduceOpName(message.reduceOp);
  const std::array<int64_t, 9> row{session.definitions.string(lock, message.operatorName),
                                   text(nameOf(message.op)),
                                   group.id,
                                   key[1],
                                   message.dtype ? text(dtypeName(*message.dtype)) : 0,
                                   message.elementSize(),
                                   reduceOp ? text(reduceOp) : 0,
                                   message.isAsync,
                                   message.device ? text(message.device->str()) : 0};
  site.id = session.definitions.intern(lock, format::Definition::Site, bytesOf(row));
  sites_.emplace(bytesOf(key), site);
  return site;
}

}  // namespace commtrace
