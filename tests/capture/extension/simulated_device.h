// An accelerator that is not CUDA, with a backend that is not NCCL. A stream is the time at which its queue
// will be empty, so every true start and end is known to the test.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/version.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace simulated {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;
const c10::Device kDevice(c10::DeviceType::PrivateUse1, 0);

inline int64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

struct State {
  int64_t computeStream = 0;
  int64_t commStream = 0;
  int64_t duration = 0;  // of each collective
  std::vector<std::pair<int64_t, int64_t>> truth;
  std::vector<std::pair<int64_t, c10::intrusive_ptr<c10::ivalue::Future>>> outcomes;
  bool capturing = false;
  std::atomic<int64_t> pollingLag{0};  // before an event that is reached says so
  std::atomic<int> synchronisations{0};
  std::atomic<int> eventsWhileCapturing{0};

  int64_t computeReady() const { return std::max(now(), computeStream); }
  int64_t launch(int64_t& stream) {
    const int64_t start = std::max(computeReady(), stream);
    truth.emplace_back(start, stream = start + duration);
    return stream;
  }
};
inline State state;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static int64_t& timeOf(void* event) { return *static_cast<int64_t*>(event); }

  c10::DeviceType type() const override { return kDevice.type(); }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    state.eventsWhileCapturing += state.capturing;
    *event = *event ? *event : new int64_t;
    timeOf(*event) = state.computeReady();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete &timeOf(event); }
  bool queryEvent(void* event) const override { return now() >= timeOf(event) + state.pollingLag; }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    TORCH_CHECK(queryEvent(first) && queryEvent(second), "an event is not ready");
    return static_cast<float>((timeOf(second) - timeOf(first)) / 1e6);
  }
  void synchronizeEvent(void*) const override { ++state.synchronisations; }
  void synchronizeStream(const c10::Stream&) const override { ++state.synchronisations; }
  void synchronizeDevice(c10::DeviceIndex) const override { ++state.synchronisations; }
#if TORCH_VERSION_MINOR >= 12
  bool isStreamCapturing(const c10::Stream&) const override { return state.capturing; }
#endif
};

struct Work final : c10d::Work {
  Work() : end(state.launch(state.commStream)) { state.outcomes.emplace_back(end, outcome); }

  bool wait(std::chrono::milliseconds) override { return synchronize(), true; }
  void synchronize() override { state.computeStream = std::max(state.computeStream, end); }
  bool isCompleted() override { return now() >= end; }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override { return outcome; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto completeAtOnce = c10::make_intrusive<c10::ivalue::Future>(c10::NoneType::get());
    completeAtOnce->markCompleted();
    return completeAtOnce;
  }

  const int64_t end;
  const c10::intrusive_ptr<c10::ivalue::Future> outcome =
      c10::make_intrusive<c10::ivalue::Future>(c10::AnyType::get());
};

struct Backend final : c10d::Backend {
  Backend() : c10d::Backend(0, 2) {}

  const std::string getBackendName() const override { return "simulated"; }
  void startCoalescing() override { coalescing = true; }
  WorkPointer endCoalescing() override { return coalescing = false, launch(); }
  WorkPointer send(std::vector<at::Tensor>&, int, int) override { return launch(); }
  WorkPointer recv(std::vector<at::Tensor>&, int, int) override { return launch(); }

  WorkPointer allreduce(std::vector<at::Tensor>&, const c10d::AllreduceOptions& options) override {
    return options.asyncOp ? launch() : (state.launch(state.computeStream), WorkPointer());
  }

  WorkPointer launch() const { return coalescing ? WorkPointer() : WorkPointer(c10::make_intrusive<Work>()); }

  bool coalescing = false;
};

inline void bind(pybind11::module_& module) {
  module.def("simulated_group", [] {
    static const c10::impl::DeviceGuardImplRegistrar registrar(kDevice.type(), new Guard);
    auto group = c10::make_intrusive<c10d::ProcessGroup>(0, 2);
    group->setBackend(kDevice.type(), c10d::ProcessGroup::CUSTOM, c10::make_intrusive<Backend>());
    group->setGroupName("simulated");
    state.truth.clear();
    state.outcomes.clear();
    return group;
  });
  module.def("simulated_tensor", [](int64_t numel) {
    c10::Storage storage(c10::Storage::use_byte_size_t(), numel * sizeof(float),
                         c10::DataPtr(nullptr, kDevice));
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
        caffe2::TypeMeta::Make<float>());
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous({numel});
    return tensor;
  });
  module.def("compute", [](int64_t duration) { state.computeStream = state.computeReady() + duration; });
  module.def("set_collective_duration", [](int64_t duration) { state.duration = duration; });
  module.def("set_polling_lag", [](int64_t lag) { state.pollingLag = lag; });
  module.def("set_capturing", [](bool capturing) { state.capturing = capturing; });
  module.def("drain", [] {
    std::this_thread::sleep_for(
        std::chrono::nanoseconds(std::max(state.computeStream, state.commStream) - now()));
  });
  module.def("run_watchdog", [](int result) {
    for (const auto& [end, outcome] : std::exchange(state.outcomes, {})) {
      outcome->markCompleted(c10::IValue(result));
    }
  });
  module.def("truth", [] { return state.truth; });
  module.def("misuses", [] { return state.synchronisations + state.eventsWhileCapturing; });
}

}  // namespace simulated
