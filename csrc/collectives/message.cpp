#include "collectives/message.h"

#include <ATen/SparseTensorImpl.h>

#include <algorithm>

namespace commtrace {
namespace {

constexpr const char* kReduceOps[] = {"sum",  "avg", "product", "min",       "max",
                                      "band", "bor", "bxor",    "premul_sum"};

Op opNamed(std::string_view name) {
  // In this order, since some names hold others.
  constexpr std::pair<std::string_view, Op> kStems[] = {{"allreduce", Op::AllReduce},
                                                        {"allgather", Op::AllGather},
                                                        {"reduce_scatter", Op::ReduceScatter},
                                                        {"alltoall", Op::AllToAll},
                                                        {"broadcast", Op::Broadcast},
                                                        {"reduce", Op::Reduce},
                                                        {"gather", Op::Gather},
                                                        {"scatter", Op::Scatter},
                                                        {"barrier", Op::Barrier},
                                                        {"send", Op::Send},
                                                        {"recv", Op::Recv}};
  for (const auto& [stem, op] : kStems) {
    if (name.find(stem) != std::string_view::npos) {
      return op;
    }
  }
  return Op::Custom;
}

void addTensor(const at::Tensor& tensor, Payload& payload, Message& message) {
  if (!tensor.defined()) [[unlikely]] {
    return;
  }
  int64_t numel = tensor.numel();
  if (tensor.is_sparse()) [[unlikely]] {
    // Only the stored values travel, with their indices.
    const auto* sparse = static_cast<const at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
    numel = sparse->values().numel();
    payload.bytes += sparse->indices().numel() * sparse->indices().element_size();
  }
  payload.numel += numel;
  payload.bytes += numel * tensor.element_size();
  if (!message.dtype) [[likely]] {
    message.dtype = tensor.scalar_type();
    message.device = tensor.device();
  }
}

// For a list with one entry a member. Some operators wrap that list in another.
std::vector<int64_t> sizesOfMembers(const c10::IValue& value, size_t groupSize) {
  std::vector<int64_t> sizes;
  if (!value.isList()) {
    return sizes;
  }
  Arguments members = value.toListRef();
  if (members.size() == 1 && members[0].isList() && groupSize > 1) {
    members = members[0].toListRef();
  }
  for (const c10::IValue& member : members.size() == groupSize ? members : Arguments()) {
    Payload payload;
    Message ignored;
    addTensors(member, payload, ignored);
    sizes.push_back(payload.numel);
  }
  return sizes;
}

void splitIfUneven(const c10::IValue& value, int groupSize, Payload& payload) {
  std::vector<int64_t> sizes = sizesOfMembers(value, groupSize);
  if (std::ranges::adjacent_find(sizes, std::not_equal_to<>()) != sizes.end()) {
    payload.splits = std::move(sizes);
  }
}

// all_to_all_single counts rows, and takes an empty list for equal parts.
std::vector<int64_t> splitsInElements(const c10::IValue& value, const c10::IValue& rows, int groupSize) {
  const at::Tensor& tensor = value.toTensor();
  std::vector<int64_t> splits = rows.toIntVector();
  if (splits.empty()) {
    return std::vector<int64_t>(groupSize, tensor.numel() / std::max(groupSize, 1));
  }
  const int64_t rowSize = tensor.dim() > 0 ? c10::multiply_integers(tensor.sizes().slice(1)) : 1;
  for (int64_t& split : splits) {
    split *= rowSize;
  }
  return splits;
}

}  // namespace

void addTensors(const c10::IValue& value, Payload& payload, Message& message) {
  if (value.isTensor()) {
    addTensor(value.toTensor(), payload, message);
  }
  for (const c10::IValue& item : value.isList() ? value.toListRef() : Arguments()) {
    addTensors(item, payload, message);
  }
}

const char* reduceOpName(int reduceOp) {
  return reduceOp >= 0 && reduceOp < std::ssize(kReduceOps) ? kReduceOps[reduceOp] : nullptr;
}

int reduceOpNamed(std::string_view name) {
  const auto* found = std::ranges::find(kReduceOps, name);
  return found != std::end(kReduceOps) ? static_cast<int>(found - kReduceOps) : -1;
}

const char* nameOf(Op op) {
  constexpr const char* kNames[] = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all",
                                    "broadcast",  "reduce",     "gather",         "scatter",
                                    "barrier",    "send",       "recv",           "custom"};
  return kNames[static_cast<size_t>(op)];
}

Operator::Operator(const c10::FunctionSchema& schema, Op op)
    : name(schema.name()),
      op(op),
      argumentCount(schema.arguments().size()),
      returnsWork(!schema.returns().empty() && schema.returns().back().type()->str().ends_with("c10d.Work")) {
}

Operator::Operator(const c10::FunctionSchema& schema) : Operator(schema, opNamed(schema.name())) {
  for (int position = 0; position < std::ssize(schema.arguments()); ++position) {
    const std::string& argument = schema.arguments()[position].name();
    if (argument == "process_group") {
      group = position;
    } else if (argument.ends_with("split_sizes")) {
      (argument.starts_with("input") ? inSplits : outSplits) = position;
    } else if (argument.starts_with("input")) {
      input = position;
    } else if (argument.starts_with("output")) {
      output = position;
    } else if (argument == "tensors" || argument == "tensor") {
      input = op == Op::Recv ? -1 : position;
      output = op == Op::Send ? -1 : position;
    } else if (argument.starts_with("root") && argument != "root_tensor") {
      peer = position;
    } else if (argument == "dst" || argument == "src") {
      peer = position;
    } else if (argument == "tag") {
      tag = position;
    } else if (argument == "reduce_op") {
      reduceOp = position;
    } else if (argument == "async_op" || argument == "asyncOp") {
      isAsync = position;
    }
  }
}

c10d::ProcessGroup* Operator::groupOf(Arguments arguments) const {
  return objectOf<c10d::ProcessGroup>(arguments[group]);
}

Message Operator::read(Arguments arguments, int groupSize) const {
  Message message;
  message.op = op;
  message.operatorName = name;
  if (input >= 0) {
    addTensors(arguments[input], message.in, message);
  }
  if (output >= 0) {
    addTensors(arguments[output], message.out, message);
  }
  if (op == Op::Barrier) {
    // Its tensor only chooses the device.
    message.in = message.out = {};
    message.dtype.reset();
  } else if (inSplits >= 0 && outSplits >= 0) {
    message.in.splits = splitsInElements(arguments[input], arguments[inSplits], groupSize);
    message.out.splits = splitsInElements(arguments[output], arguments[outSplits], groupSize);
  } else if (op == Op::AllToAll) {
    message.in.splits = sizesOfMembers(arguments[input], groupSize);
    message.out.splits = sizesOfMembers(arguments[output], groupSize);
  } else if (name.find("tensor_coalesced") == std::string::npos) {
    // In those, a list holds separate messages, not the parts of one.
    if (op == Op::AllGather || op == Op::Gather) {
      splitIfUneven(arguments[output], groupSize, message.out);
    } else if (op == Op::ReduceScatter || op == Op::Scatter) {
      splitIfUneven(arguments[input], groupSize, message.in);
    }
  }
  message.peer = peer >= 0 ? arguments[peer].toInt() : -1;
  message.tag = tag >= 0 ? arguments[tag].toInt() : 0;
  if (const auto* reduction = reduceOp >= 0 ? objectOf<c10d::ReduceOp>(arguments[reduceOp]) : nullptr) {
    message.reduceOp = reduction->op_;
  }
  message.isAsync = isAsync >= 0 ? arguments[isAsync].toBool() : returnsWork;
  return message;
}

Message Operator::read(at::TensorList inputs, at::TensorList outputs, const c10d::ReduceOp* reduction,
                       bool async) const {
  Message message;
  message.op = op;
  message.operatorName = name;
  for (const at::Tensor& tensor : inputs) {
    addTensor(tensor, message.in, message);
  }
  for (const at::Tensor& tensor : outputs) {
    addTensor(tensor, message.out, message);
  }
  message.reduceOp = reduction ? reduction->op_ : -1;
  message.isAsync = async;
  return message;
}

}  // namespace commtrace
