#include "collectives/symmetric.h"

#include "groups/groups.h"

namespace commtrace {
namespace {

std::optional<Op> symmetricOpNamed(std::string_view name) {
  if (name.ends_with("get_remote_tensors")) {
    return std::nullopt;
  }
  // In this order, since some names hold others. No peer takes part in the custom ones.
  constexpr std::pair<std::string_view, Op> kStems[] = {
      {"all_reduce", Op::AllReduce}, {"all_gather", Op::AllGather}, {"reduce_scatter", Op::ReduceScatter},
      {"all_to_all", Op::AllToAll},  {"broadcast", Op::Broadcast},  {"reduce", Op::Reduce},
      {"_put", Op::Custom},          {"_get", Op::Custom},          {"_signal", Op::Custom},
      {"multicast", Op::Custom}};
  for (const auto& [stem, op] : kStems) {
    if (name.find(stem) != std::string_view::npos) {
      return op;
    }
  }
  return std::nullopt;
}

int positionOf(const c10::FunctionSchema& schema, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const auto position = schema.argumentIndexWithName(name)) {
      return *position;
    }
  }
  return -1;
}

Payload scaled(const Payload& payload, int64_t times, int64_t over) {
  over = std::max<int64_t>(over, 1);
  return {payload.numel * times / over, payload.bytes * times / over, std::nullopt};
}

}  // namespace

Operator symmetricOperator(const c10::FunctionSchema& schema) {
  const std::optional<Op> kind = symmetricOpNamed(schema.name());
  Operator op(schema, kind.value_or(Op::Custom));
  op.isSymmetric = true;
  if (kind) {
    op.group = positionOf(schema, {"group_name"});
    op.input = positionOf(
        schema, {"input", "tensor", "A", "local_input", "src", "dst", "in_tile", "in_tiles", "sigpad"});
    op.output = positionOf(schema, {"out", "output", "out_tile"});
    op.peer = positionOf(schema, {"root", "peer"});
    op.reduceOp = positionOf(schema, {"reduce_op", "red_op"});
  }
  return op;
}

SymmetricArguments::SymmetricArguments(const Operator& op, const c10::FunctionSchema& schema,
                                       Arguments values)
    : op_(op), schema_(schema), values_(values) {
  if (const c10::IValue* name = named("group_name"); name && name->isString()) {
    group_ = resolveGroup(name->toStringRef());
  }
}

const c10::IValue* SymmetricArguments::named(const char* name) const {
  const int position = positionOf(schema_, {name});
  return position >= 0 && !values_[position].isNone() ? &values_[position] : nullptr;
}

Message SymmetricArguments::read(int groupSize) const {
  const auto isNamed = [&](const char* part) { return op_.name.find(part) != std::string::npos; };
  Message message;
  // Without its group, a call could not be matched with its peers'.
  message.op = group_ ? op_.op : Op::Custom;
  message.operatorName = op_.name;
  message.isSymmetric = true;
  message.timedInPart = isNamed("matmul");
  message.isAsync = isNamed("low_contention");
  message.peer = op_.peer >= 0 ? values_[op_.peer].toInt() : -1;
  message.reduceOp = op_.reduceOp >= 0 ? reduceOpNamed(values_[op_.reduceOp].toStringRef()) : -1;
  addTensors(values_[op_.input], message.in, message);

  // What is scattered is the product.
  if (const c10::IValue* right = named("B"); right && right->toTensor().dim() == 2 && message.dtype) {
    const c10::IntArrayRef shape = right->toTensor().sizes();
    const c10::IValue* dtype = named("out_dtype");
    message.dtype = dtype ? dtype->toScalarType() : *message.dtype;
    message.in.numel = scaled(message.in, shape[1], shape[0]).numel;
    message.in.bytes = message.in.numel * message.elementSize();
  }

  if (op_.output >= 0) {
    addTensors(values_[op_.output], message.out, message);
  } else if (message.op == Op::AllGather) {
    message.out = scaled(message.in, groupSize, 1);
  } else if (message.op == Op::ReduceScatter) {
    message.out = scaled(message.in, 1, groupSize);
  } else if (message.op != Op::Custom) {
    message.out = message.in;
  } else if (isNamed("_get")) {
    std::swap(message.in, message.out);
  } else if (isNamed("wait")) {
    message.in = {};
  }
  return message;
}

}  // namespace commtrace
