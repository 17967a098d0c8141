#include "causes/stacks.h"

#include "session.h"

namespace commtrace {

CallStack::CallStack(Session& session) : count_(commtraceOwnFrames(frames_.data(), frames_.size())) {
  const uint64_t key = hash();
  {
    const Lock lock;
    if (const auto found = session.stacks.find(key); found != session.stacks.end()) {
      info_ = found->second;
      return;
    }
  }
  info_ = std::make_shared<StackInfo>(runsPython() ? describe(session) : StackInfo());
  const Lock lock;
  session.stacks[key] = info_;
}

uint64_t CallStack::hash() const {
  uint64_t value = count_;
  for (size_t depth = 0; depth < count_; ++depth) {
    const auto address = reinterpret_cast<uintptr_t>(frames_[depth].code);
    const uint64_t frame = address ^ (static_cast<uint64_t>(frames_[depth].offset) << 44);
    const auto product = static_cast<unsigned __int128>(value ^ frame) * 0x9e3779b97f4a7c15;
    value = static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  }
  return value;
}

StackInfo CallStack::describe(Session& session) const {
  const auto question = [&](py::handle describer) {
    py::list frames;
    for (size_t depth = 0; depth < count_; ++depth) {
      PyCodeObject* code = frames_[depth].code;
      frames.append(py::make_tuple(py::handle(reinterpret_cast<PyObject*>(code)),
                                   PyCode_Addr2Line(code, frames_[depth].offset)));
    }
    return describer.attr("stack")(frames).cast<StackInfo>();
  };
  return session.describer.ask(question).value_or(StackInfo());
}

}  // namespace commtrace
