// Tags a custom collective, so that it shows in commtrace's journal and in torch.profiler.
//
//   COMMTRACE_RECORD_PARAM_COMMS(seq, group, rank, "ring_exchange", in.numel(), out.numel(),
//                                in.scalar_type(), in_splits, out_splits);
//
// The tag lasts to the end of the enclosing block. Add commtrace.get_include() to the include path; there is
// nothing to link, and the extension works the same where commtrace is not loaded.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <atomic>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>
#include <tuple>
#include <type_traits>
#include <vector>

namespace commtrace {
namespace detail {

// Plain data only, since the extension and the tracer are compiled apart. Frozen: a change needs a new name
// for the operator below.
struct Tag {
  int64_t seq;
  const char* groupName;
  const char* groupDescription;
  const char* name;
  int64_t inNumel;
  int64_t outNumel;
  int64_t dtype;
  const int64_t* inSplits;
  size_t inSplitCount;
  const int64_t* outSplits;
  size_t outSplitCount;
};

struct Tracer {
  void* (*begin)(const Tag* tag);
  void (*end)(void* call, bool failed);
  int (*groupSize)(const char* groupName);
};

// The dispatcher is the one registry that both sides already link. The tracer declares this operator with the
// address of its functions as an argument's default.
constexpr const char* kTracerOperator = "commtrace::_tracer_v1";

inline const Tracer* findTracer() {
  static std::atomic<const Tracer*> found{nullptr};
  if (found.load() == nullptr) {
    if (const auto declared = c10::Dispatcher::singleton().findSchema({kTracerOperator, ""})) {
      found = reinterpret_cast<const Tracer*>(declared->schema().arguments()[0].default_value()->toInt());
    }
  }
  return found.load();
}

// The macros' `seq`: a number, or torch's pair of a number and whether the call is point-to-point.
struct Sequence {
  Sequence(int64_t number) : number(number) {}
  template <class Number>
  Sequence(const std::tuple<Number, bool>& pair)
      : number(static_cast<int64_t>(std::get<0>(pair))), isP2P(std::get<1>(pair)) {}

  int64_t number;
  bool isP2P = false;
};

// The macros' `group`: a name, torch's pair of name and description, or a pointer to a process group.
struct GroupLabel {
  GroupLabel(std::string name) : name(std::move(name)) {}
  GroupLabel(const char* name) : name(name) {}
  template <class Name, class Description>
  GroupLabel(const std::tuple<Name, Description>& pair)
      : name(std::get<0>(pair)), description(std::get<1>(pair)) {}
  template <class Pointer, class = decltype(std::declval<const Pointer&>()->getGroupDesc())>
  GroupLabel(const Pointer& group)
      : name(group->getGroupName()), description(group->getGroupDesc()), size(group->getSize()) {}

  std::string name;
  std::string description;
  int size = -1;
  // torch holds the members as a range. These values mean that they are unknown or form none.
  int firstRank = -1;
  int rankStride = -1;
};

// The macros' splits: a vector, an IntArrayRef or a braced list.
struct Splits {
  Splits() = default;
  Splits(std::initializer_list<int64_t> sizes) : sizes(sizes) {}
  template <class Range, class = decltype(std::declval<const Range&>().begin())>
  Splits(const Range& sizes) : sizes(sizes.begin(), sizes.end()) {}

  std::vector<int64_t> sizes;
};

// Kineto writes names into its JSON as they are, so one quote would make the whole trace unreadable.
inline std::string safeForKineto(std::string text) {
  for (char& letter : text) {
    const bool control = static_cast<unsigned char>(letter) < 0x20;
    letter = letter == '"' ? '\'' : letter == '\\' ? '/' : control ? ' ' : letter;
  }
  return text;
}

// Older releases of torch lack the asynchronous flag and the sequence number.
template <class Info, class... Arguments>
Info constructInfo(bool isAsync, Arguments&&... arguments) {
  if constexpr (std::is_constructible_v<Info, Arguments..., bool>) {
    return Info(std::forward<Arguments>(arguments)..., isAsync);
  } else {
    return Info(std::forward<Arguments>(arguments)...);
  }
}
template <class Info>
auto setSequence(Info* info, Sequence seq) -> decltype(info->setSequenceInfo(0, false)) {
  info->setSequenceInfo(seq.number, seq.isP2P);
}
inline void setSequence(void*, Sequence) {}

}  // namespace detail

// Derives from torch's class, which is what Kineto reads.
class ParamCommsDebugInfo : public torch::ParamCommsDebugInfo {
 public:
  ParamCommsDebugInfo(detail::Sequence seq, detail::GroupLabel group, int rank, std::string name,
                      int64_t in_numel, int64_t out_numel, at::ScalarType dtype,
                      detail::Splits in_splits = {}, detail::Splits out_splits = {}, bool is_async = false)
      : torch::ParamCommsDebugInfo(detail::constructInfo<torch::ParamCommsDebugInfo>(
            is_async,
            std::make_tuple(detail::safeForKineto(group.name), detail::safeForKineto(group.description)),
            rank, detail::safeForKineto(name), in_numel, out_numel, dtype, std::move(in_splits.sizes),
            std::move(out_splits.sizes), group.firstRank, group.rankStride, sizeOf(group))),
        seq_(seq),
        group_(std::move(group)),
        name_(std::move(name)),
        isAsync_(is_async) {
    detail::setSequence(static_cast<torch::ParamCommsDebugInfo*>(this), seq);
  }

  // getRank, getDType, getInputSplitSizes and getOutputSplitSizes are inherited.
  const std::string& getCollectiveName() const { return name_; }
  const std::string& getColumnName() const { return name_; }
  int64_t getInMessageSize() const { return getInMessageNelems(); }
  int64_t getOutMessageSize() const { return getOutMessageNelems(); }
  int64_t getSeq() const { return seq_.number; }
  const std::string& getGroupName() const { return group_.name; }

  // What follows serves the scopes below, and is not for users.
  detail::Tag tag() const {
    const auto& in = getInputSplitSizes();
    const auto& out = getOutputSplitSizes();
    return {seq_.number,
            group_.name.c_str(),
            group_.description.c_str(),
            name_.c_str(),
            getInMessageSize(),
            getOutMessageSize(),
            static_cast<int64_t>(getDType()),
            in.data(),
            in.size(),
            out.data(),
            out.size()};
  }

  // In the order of torch's own macros, which execution traces rely on.
  void appendProfilerInputs(std::vector<c10::IValue>& inputs) const {
    inputs.insert(inputs.end(), {std::make_tuple(seq_.number, seq_.isP2P),
                                 std::make_tuple(getProcessGroupName(), getProcessGroupDesc()), getRank(),
                                 torch::ParamCommsDebugInfo::getCollectiveName(), getInputSplitSizes(),
                                 getOutputSplitSizes(), getGlobalRankStart(), getGlobalRankStride(),
                                 getWorldSize(), isAsync_});
  }

 private:
  static int sizeOf(const detail::GroupLabel& group) {
    const detail::Tracer* tracer = group.size < 0 ? detail::findTracer() : nullptr;
    return tracer ? tracer->groupSize(group.name.c_str()) : group.size;
  }

  detail::Sequence seq_;
  detail::GroupLabel group_;
  std::string name_;
  bool isAsync_;
};

namespace detail {

// The debug-info guard and the record_param_comms scope.
class ProfilerScope {
 public:
  explicit ProfilerScope(const std::shared_ptr<ParamCommsDebugInfo>& info, c10::IValue inputs = {},
                         c10::IValue outputs = {})
      : guard_(c10::DebugInfoKind::PARAM_COMMS_INFO, info) {
    if (!function_.isActive()) {
      return;
    }
    // The record only borrows its inputs, for the length of this call.
    std::vector<c10::IValue> arguments;
    if (!inputs.isNone()) {
      arguments.push_back(std::move(inputs));
    }
    info->appendProfilerInputs(arguments);
    function_.before(at::kParamCommsCallName.c_str(),
                     c10::ArrayRef<const c10::IValue>(arguments.data(), arguments.size()));
    if (!outputs.isNone() && function_.needsOutputs()) {
      function_.setOutputs(std::vector<c10::IValue>{std::move(outputs)});
    }
  }

 private:
  c10::DebugInfoGuard guard_;
  at::RecordFunction function_{at::RecordScope::FUNCTION};
};

// The profiler's scope, and a row of the journal that fails if an exception ends the block.
class TagScope {
 public:
  explicit TagScope(const std::shared_ptr<ParamCommsDebugInfo>& info, c10::IValue inputs = {},
                    c10::IValue outputs = {})
      : profiler_(info, std::move(inputs), std::move(outputs)), tracer_(findTracer()) {
    const Tag tag = info->tag();
    call_ = tracer_ ? tracer_->begin(&tag) : nullptr;
  }
  TagScope(const TagScope&) = delete;
  ~TagScope() {
    if (call_ != nullptr) {
      tracer_->end(call_, failed_ || std::uncaught_exceptions() > exceptions_);
    }
  }

  void fail() { failed_ = true; }

 private:
  ProfilerScope profiler_;
  const Tracer* tracer_;
  void* call_;
  int exceptions_ = std::uncaught_exceptions();
  bool failed_ = false;
};

}  // namespace detail
}  // namespace commtrace

// COMMTRACE_RECORD_PARAM_COMMS(seq, group, rank, name, in_numel, out_numel, dtype, in_splits, out_splits)
// The tail is variadic so that the commas of a braced list of splits pass through.
#define COMMTRACE_RECORD_PARAM_COMMS(seq, group, ...) \
  COMMTRACE_RECORD_PARAM_COMMS_DATA(seq, group, ::c10::IValue(), ::c10::IValue(), __VA_ARGS__)

// The same, with the input and output tensors, or lists of them, for the profiler's shapes.
#define COMMTRACE_RECORD_PARAM_COMMS_DATA(seq, group, inputs, outputs, ...) \
  ::commtrace::detail::TagScope C10_ANONYMOUS_VARIABLE(commtraceTagScope)(  \
      std::shared_ptr<::commtrace::ParamCommsDebugInfo>(                    \
          new ::commtrace::ParamCommsDebugInfo(seq, group, __VA_ARGS__)),   \
      ::c10::IValue(inputs), ::c10::IValue(outputs))
