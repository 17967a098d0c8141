#include "completion/nccl_hooks.h"

#include "completion/nccl_launcher.h"
#include "device/device.h"
#include "session/session.h"

namespace commtrace {
namespace {

std::atomic<bool> ncclIsHooked{false};

// Each takes some integers and pointers, then a communicator and a stream. Its "Config" variant takes one
// more.
struct NcclOperation {
  const char* name;
  size_t communicatorAt;
};
constexpr NcclOperation kNcclOperations[] = {
    {"ncclAllReduce", 5}, {"ncclAllGather", 4}, {"ncclReduceScatter", 5}, {"ncclAlltoAll", 4},
    {"ncclBroadcast", 5}, {"ncclBcast", 4},     {"ncclReduce", 6},        {"ncclGather", 5},
    {"ncclScatter", 5},   {"ncclSend", 4},      {"ncclRecv", 4}};

// An integer and a pointer are passed alike, so a hook hands each argument on without knowing which it is.
template <size_t>
using Word = void*;

template <size_t Entry, size_t... Index>
void hookOperation(const Imports& imports, const char* suffix, std::index_sequence<Index...>) {
  static int (*original)(Word<Index>...);
  const auto hook = +[](Word<Index>... arguments) {
    constexpr size_t at = kNcclOperations[Entry].communicatorAt;
    const std::array words{arguments...};
    return NcclLauncher::ofThisThread().enqueue(words[at], words[at + 1],
                                                [&] { return original(arguments...); });
  };
  imports.redirect((kNcclOperations[Entry].name + std::string(suffix)).c_str(), original, hook);
}

template <size_t... Entry>
void hookOperations(const Imports& imports, std::index_sequence<Entry...>) {
  (hookOperation<Entry>(imports, "", std::make_index_sequence<kNcclOperations[Entry].communicatorAt + 2>()),
   ...);
  (hookOperation<Entry>(imports, "Config",
                        std::make_index_sequence<kNcclOperations[Entry].communicatorAt + 3>()),
   ...);
}

bool hookGroups(const Imports& imports) {
  static int (*start)();
  static int (*end)();
  static int (*simulate)(void*);
  const auto started = +[] { return NcclLauncher::ofThisThread().groupStarted(), start(); };
  const auto ended = +[] { return NcclLauncher::ofThisThread().groupEnded([] { return end(); }); };
  const auto simulated =
      +[](void* info) { return NcclLauncher::ofThisThread().groupSimulated(), simulate(info); };
  imports.redirect("ncclGroupSimulateEnd", simulate, simulated);
  return imports.redirect("ncclGroupEnd", end, ended) && imports.redirect("ncclGroupStart", start, started);
}

template <class... Rest>
void hookAbort(const Imports& imports, const char* name) {
  static int (*original)(void*, Rest...);
  const auto hook = +[](void* communicator, Rest... rest) {
    if (const auto session = Session::current()) {
      for (const auto& device : session->part<Devices>().all()) {
        device->aborting(communicator);
      }
    }
    return original(communicator, rest...);
  };
  imports.redirect(name, original, hook);
}

}  // namespace

void hookNccl(const Imports& torchCuda) {
  if (hookGroups(torchCuda)) {
    hookOperations(torchCuda, std::make_index_sequence<std::size(kNcclOperations)>());
    hookAbort(torchCuda, "ncclCommAbort");
    hookAbort<int>(torchCuda, "ncclCommRevoke");
    ncclIsHooked = true;
  }
}

bool isNcclHooked() { return ncclIsHooked; }

}  // namespace commtrace
