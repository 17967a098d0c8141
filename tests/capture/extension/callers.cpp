// A user's extension: it tags custom collectives with the public macros, and calls c10d from C++.
#include <torch/csrc/utils/pybind.h>

#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "param_comms.h"
#include "simulated_device.h"

namespace py = pybind11;
using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

PYBIND11_MODULE(callers, module) {
  module.def("tag_by_name", [] {
    COMMTRACE_RECORD_PARAM_COMMS(7, "my ring", 1, "ring_exchange", int64_t{5} << 32, 12, at::kBFloat16,
                                 {4, 8}, {});
  });

  module.def("tag_with_data", [](const Group& group, const at::Tensor& input, const at::Tensor& output) {
    const std::vector<int64_t> splits(group->getSize(), output.numel() / group->getSize());
    COMMTRACE_RECORD_PARAM_COMMS_DATA(std::make_tuple(int64_t{3}, false), group, input, std::vector{output},
                                      group->getRank(), "fused_gather", input.numel(), output.numel(),
                                      input.scalar_type(), std::vector<int64_t>(), splits);
  });

  module.def("tag_and_throw", [] {
    COMMTRACE_RECORD_PARAM_COMMS(0, std::make_tuple("0", "default_pg"), 0, "doomed", 1, 1, at::kFloat, {},
                                 {});
    throw std::runtime_error("planted");
  });

  module.def("getters", [] {
    const commtrace::ParamCommsDebugInfo info(1, "g", 3, "a \"name\"", int64_t{1} << 40, 6, at::kHalf, {1, 2},
                                              {3});
    const torch::ParamCommsDebugInfo& base = info;
    return py::make_tuple(info.getRank(), info.getCollectiveName(), info.getColumnName(),
                          info.getInMessageSize(), info.getOutMessageSize(), info.getDType(),
                          info.getInputSplitSizes(), info.getOutputSplitSizes(), base.getInMessageNelems());
  });

  // The GIL stays held throughout, so a tracer that wanted it on that thread would hang.
  module.def("all_reduce_on_a_native_thread", [](const Group& group, const at::Tensor& tensor) {
    std::vector<at::Tensor> tensors{tensor};
    std::thread([&] { group->allreduce(tensors)->wait(); }).join();
  });

  simulated::bind(module);
}
