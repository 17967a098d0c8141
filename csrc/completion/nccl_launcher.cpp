#include "completion/nccl_launcher.h"

#include "collectives/symmetric.h"
#include "device/device.h"
#include "session/session.h"

namespace commtrace {

NcclLauncher& NcclLauncher::ofThisThread() {
  thread_local NcclLauncher launcher;
  return launcher;
}

void NcclLauncher::expect(std::shared_ptr<Call> call, c10::Device device) {
  expected_.push_back(std::move(call));
  device_ = device;
}

Calls NcclLauncher::takeUnlaunched() { return std::exchange(expected_, {}); }

void NcclLauncher::forget(const Call& call) {
  if (!expected_.empty() && expected_.back().get() == &call) {
    expected_.pop_back();
  }
}

bool NcclLauncher::hasUnlaunched() const { return !expected_.empty() || !grouped_.empty(); }

Launches NcclLauncher::leaveBackend() { return --backendDepth_ == 0 ? closeLaunched() : Launches(); }

int NcclLauncher::enqueue(const void* communicator, void* stream, c10::function_ref<int()> ncclFunction) {
  if (const auto session = Session::current()) {
    session->guard([&] { assign(*session, communicator, stream); });
  }
  return groupDepth_ > 0 ? ncclFunction() : launchGrouped(ncclFunction);
}

void NcclLauncher::assign(Session& session, const void* communicator, void* stream) {
  const auto matches = [&](const auto& launch) { return launch->goesTo(communicator, stream); };
  const auto grouped = std::ranges::find_if(grouped_, matches);
  if (!expected_.empty()) {
    std::shared_ptr<Launch> launch = grouped != grouped_.end() ? *grouped : nullptr;
    if (!launch || launch->hasBegun()) {
      const auto device = session.part<Devices>().of(device_);
      launch = std::make_shared<Launch>(device, communicator, cuda::streamOf(device->id(), stream),
                                        Precision::Exact);
      grouped_.push_back(launch);
    }
    launch->calls.append(expected_);
    expected_.clear();
  } else if (grouped == grouped_.end()) {
    if (backendDepth_ == 0 && !inSymmetricOperator()) {
      session.note(
          "NCCL was called past the process group, for instance through a backend object or torch.cuda.nccl. "
          "Those calls are missing.");
    }
    // A further kernel of the call that this thread is in.
    for (const auto& launch : launched_) {
      matches(launch) ? grouped_.push_back(launch) : launch->blur();
    }
  }
}

int NcclLauncher::groupEnded(c10::function_ref<int()> ncclFunction) {
  // The group may have begun before the hooks were in place.
  groupDepth_ = std::max(groupDepth_ - 1, 0);
  return groupDepth_ > 0 ? ncclFunction() : launchGrouped(ncclFunction);
}

void NcclLauncher::groupSimulated() {
  groupDepth_ = std::max(groupDepth_ - 1, 0);
  for (const auto& launch : std::exchange(grouped_, {})) {
    launch->endUntimed();
  }
}

int NcclLauncher::launchGrouped(c10::function_ref<int()> ncclFunction) {
  constexpr int kSuccess = 0, kInProgress = 7;
  const Launches launches = std::exchange(grouped_, {});
  for (const auto& launch : launches) {
    if (!launch->hasBegun()) {
      launched_.push_back(launch);
    }
    launch->begin();
  }
  const int result = ncclFunction();
  for (const auto& launch : launches) {
    if (result == kSuccess) {
      launch->end();
    } else if (result == kInProgress) {
      inProgress_ = true;
    } else {
      launch->fail("NCCL returned error " + std::to_string(result));
    }
  }
  if (backendDepth_ == 0) {
    // Nothing will say when such a launch has been made, so it gets no end.
    inProgress_ = false;
    closeLaunched();
  }
  return result;
}

Launches NcclLauncher::closeLaunched() {
  const bool needsEnd = std::exchange(inProgress_, false);
  for (const auto& launch : launched_) {
    if (needsEnd) {
      launch->end();
    }
    launch->close();
  }
  return std::exchange(launched_, {});
}

}  // namespace commtrace
