// Follows one call of a function that redistributes a tensor, be it DTensor's or spmd_types'.
#pragma once

#include <optional>

#include "causes/redistribution.h"
#include "python/tensors.h"

namespace commtrace {

// The compiler redistributes fake tensors while it traces, and nothing moves.
bool isOnlyTraced(const at::Tensor& tensor);

// The result of an asynchronous collective wraps the tensor that will hold the data.
// Python objects are passed around, because copying a tensor calls into Python to count the reference.
py::object dataOf(py::handle object);

// What is being redistributed.
struct RedistributionInput {
  py::object data;     // from dataOf()
  py::handle dtensor;  // the DTensor around it, if any
  // Both are for the argument of an operator.
  int64_t argumentIndex = -1;
  bool madeNode = false;
};

// Collectives point to its row from `begin` until it is destroyed. Needs the GIL.
class TracedRedistribution {
 public:
  explicit TracedRedistribution(Session& session) : session_(session) {}
  TracedRedistribution(const TracedRedistribution&) = delete;
  ~TracedRedistribution();

  void begin(const CallStack& stack, std::shared_ptr<Layout> layout, std::optional<c10::IntArrayRef> shape,
             RedistributionInput&& input);
  // `result` is null if the call raised. It does nothing without a `begin`.
  void end(PyObject* result);

 private:
  const at::Tensor& input() const { return THPVariable_Unpack(input_.ptr()); }

  Session& session_;
  Redistribution*& running_ = Redistribution::running();
  Redistribution* const outer_ = running_;
  EnclosingStack enclosing_;
  py::object input_;
  RedistributionSpan span_;
  std::optional<Redistribution> row_;
};

}  // namespace commtrace
