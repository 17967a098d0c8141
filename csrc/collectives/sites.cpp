#include "collectives/sites.h"

#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>

#include <bit>

#include "session/session.h"

namespace commtrace {
std::string dtypeName(c10::ScalarType dtype) { return torch::getTHPDtype(dtype)->name; }

Site Sites::find(Session& session, const Message& message, const Group& group,
                 c10d::ProcessGroup* processGroup, std::optional<Id> meshDimension) {
  const c10::Device device = message.device.value_or(c10::kMeta);
  const std::array<int8_t, 8> kind{static_cast<int8_t>(message.op),
                                   static_cast<int8_t>(message.dtype.value_or(c10::ScalarType::Undefined)),
                                   static_cast<int8_t>(message.reduceOp),
                                   message.isAsync,
                                   static_cast<int8_t>(device.type()),
                                   device.index()};
  Key key{reinterpret_cast<uintptr_t>(message.operatorName.data()), 0, std::bit_cast<uint64_t>(kind)};
  Id dimension = 0;
  {
    const Lock lock;
    // An operator's name has one address for good, and a custom collective's has not.
    if (message.isCustom) [[unlikely]] {
      key[0] = session.definitions.lease(lock, format::Definition::String, message.operatorName)->id;
    }
    dimension = meshDimension.value_or(group.dimension);
    key[1] = wordOf(group.id, dimension);
    if (const auto* known = valueOf(sites_, key)) {
      return known->first;
    }
  }
  return learn(session, message, group, processGroup, dimension, key);
}

Site Sites::learn(Session& session, const Message& message, const Group& group,
                  c10d::ProcessGroup* processGroup, Id dimension, const Key& key) {
  const std::string backend =
      processGroup && message.device ? backendNameOf(*processGroup, message.device->type()) : "";
  Site site;
  // torch's own have several generations, such as "nccl2" and "nccl-lazy".
  site.tagsProfilerItself = backend.starts_with("nccl") || backend.starts_with("xccl");
  site.isNccl = backend.starts_with("nccl");
  site.runsOnDevice = !backend.empty() && !message.device->is_cpu() && backend != "gloo" &&
                      backend != "mpi" && backend != "fake";
  if (message.isSymmetric) {
    // On a device, torch tags its own kernels, and NCCL their fallbacks.
    site.runsOnDevice = site.tagsProfilerItself = message.device && !message.device->is_cpu();
    site.isNccl = false;
  }

  const Lock lock;
  const auto text = [&](const std::string& value) { return session.definitions.string(lock, value); };
  const char* reduceOp = reduceOpName(message.reduceOp);
  const Lease name = session.definitions.lease(lock, format::Definition::String, message.operatorName);
  const std::array<int64_t, 9> row{name->id,
                                   text(nameOf(message.op)),
                                   group.id,
                                   dimension,
                                   message.dtype ? text(dtypeName(*message.dtype)) : 0,
                                   message.elementSize(),
                                   reduceOp ? text(reduceOp) : 0,
                                   message.isAsync,
                                   message.device ? text(message.device->str()) : 0};
  Lease definition =
      session.definitions.lease(lock, format::Definition::Site, bytesOf(row), {name, group.definition});
  site.id = definition->id;
  // Those that are still in use are soon learnt again.
  if (sites_.size() >= 4096) {
    sites_.clear();
  }
  sites_.emplace(key, std::pair(site, std::move(definition)));
  return site;
}

}  // namespace commtrace
