// What one call moves, read from the arguments of a c10d operator.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <string>
#include <string_view>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "base/hot_path.h"

namespace commtrace {

enum class Op {
  AllReduce,
  AllGather,
  ReduceScatter,
  AllToAll,
  Broadcast,
  Reduce,
  Gather,
  Scatter,
  Barrier,
  Send,
  Recv,
  Custom
};

const char* nameOf(Op op);
// Null, or -1, for one that is not known.
const char* reduceOpName(int reduceOp);
int reduceOpNamed(std::string_view name);

// One direction of a call.
struct Payload {
  int64_t numel = 0;
  int64_t bytes = 0;
  std::optional<std::vector<int64_t>> splits;
};

struct Message {
  Op op = Op::Custom;
  std::string_view operatorName;
  std::optional<c10::ScalarType> dtype;
  std::optional<c10::Device> device;
  Payload in;
  Payload out;
  int64_t peer = -1;  // within the group
  int64_t tag = 0;
  int reduceOp = -1;
  bool isAsync = false;
  bool isCustom = false;     // tagged by the user, who also gives its `seq`
  bool isSymmetric = false;  // a symm_mem:: operator's, which the group's backend has no part in
  bool timedInPart = false;  // it computes too, so its span is only a bound

  bool isP2P() const { return op == Op::Send || op == Op::Recv; }
  int64_t elementSize() const { return dtype ? static_cast<int64_t>(c10::elementSize(*dtype)) : 0; }
};

// Counts a tensor, or lists of them, into the payload. The first gives the message its dtype and device.
void addTensors(const c10::IValue& value, Payload& payload, Message& message);

using Arguments = c10::ArrayRef<c10::IValue>;

// Where an operator keeps each thing, found by the names in its schema, so that operators which a later torch
// adds need no entry here. A position of -1 means that it has no such argument.
struct Operator {
  explicit Operator(const c10::FunctionSchema& schema);

  // With no positions.
  Operator(const c10::FunctionSchema& schema, Op op);

  bool communicates() const { return (isSymmetric ? input : group) >= 0; }
  // Null if the caller passed none.
  c10d::ProcessGroup* groupOf(Arguments arguments) const;
  // It does not check the arguments: that is the backend's job, and the job must get the backend's error.
  COMMTRACE_APART Message read(Arguments arguments, int groupSize) const;
  // For an operator with no peer, whose tensors are each a whole message.
  Message read(at::TensorList inputs, at::TensorList outputs, const c10d::ReduceOp* reduction,
               bool async) const;

  std::string name;
  Op op;
  size_t argumentCount;
  bool returnsWork;
  bool isSymmetric = false;
  int group = -1, input = -1, output = -1, inSplits = -1, outSplits = -1;
  int peer = -1, tag = -1, reduceOp = -1, isAsync = -1;
};

// The object behind a custom class argument or result, or null.
template <class Class>
Class* objectOf(const c10::IValue& value) {
  return value.isObject() ? static_cast<Class*>(value.toObjectRef().getSlot(0).toCapsule().get()) : nullptr;
}

}  // namespace commtrace
