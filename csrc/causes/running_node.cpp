#include "causes/running_node.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/python_function.h>

#include <cstring>

namespace commtrace {
namespace {

template <class PythonNode>
PyObject* pythonObjectOf(const PythonNode& node) {
  if constexpr (requires { node.obj; }) {
    return node.obj;
  } else {
    return node.pyobj();
  }
}

// A Python function's node would take the GIL to say its name, and hand it to any thread that is waiting.
std::string nameOfNode(const torch::autograd::Node& node) {
  // By name, because torch does not export this type.
  const bool isPython = std::strcmp(typeid(node).name(), "N5torch8autograd6PyNodeE") == 0;
  PyObject* object = isPython ? pythonObjectOf(static_cast<const torch::autograd::PyNode&>(node)) : nullptr;
  return object ? Py_TYPE(object)->tp_name : node.name();
}

}  // namespace

RunningNode::RunningNode() : graphTask(torch::autograd::get_current_graph_task_id()) {
  if (inBackward()) {
    readNode();
  }
}

void RunningNode::readNode() {
  if (const auto node = torch::autograd::get_current_node()) {
    exists = true;
    name = nameOfNode(*node);
    thread = node->thread_id();
    sequence = node->sequence_nr();
    // Accumulators take the largest number, which saves the others a cast.
    if (const auto* accumulator =
            sequence == UINT64_MAX ? dynamic_cast<torch::autograd::AccumulateGrad*>(node.get()) : nullptr) {
      parameter = accumulator->variable.unsafeGetTensorImpl();
    }
  }
}

}  // namespace commtrace
