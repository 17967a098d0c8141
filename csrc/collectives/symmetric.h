// What one call of a symm_mem:: operator moves. They name their group, return no Work, and size their outputs
// themselves.
#pragma once

#include "collectives/message.h"

namespace commtrace {

// It `communicates()` only if it moves data or signals between ranks, on a device that a tensor names.
Operator symmetricOperator(const c10::FunctionSchema& schema);

class SymmetricArguments {
 public:
  SymmetricArguments(const Operator& op, const c10::FunctionSchema& schema, Arguments values);

  // Null for one-sided operators, which address a peer through its memory alone.
  c10d::ProcessGroup* group() const { return group_.get(); }
  Message read(int groupSize) const;
  Arguments boxed() const { return values_; }

 private:
  // Null if the operator has no such argument, or it is None.
  const c10::IValue* named(const char* name) const;

  const Operator& op_;
  const c10::FunctionSchema& schema_;
  const Arguments values_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

// Set while this thread is in such an operator. Whatever that calls, such as its c10d fallback, is part of
// it.
inline bool& inSymmetricOperator() {
  thread_local bool inside = false;
  return inside;
}

}  // namespace commtrace
