#include "causes/stacks.h"

#include <pybind11/stl.h>

#include "session.h"

namespace commtrace {
namespace {

// A job that generates code as it goes has ever new stacks. At this many, they are all forgotten.
constexpr size_t kMostStacks = 50'000;
constexpr size_t kMostUserFrames = 8;

// `place` is an offset or a line in the frame's code.
uint64_t keyOf(const CommtraceFrame& frame, int place) {
  return reinterpret_cast<uintptr_t>(frame.code) + (static_cast<uint64_t>(place) << 47);
}

int lineOf(const CommtraceFrame& frame) { return PyCode_Addr2Line(frame.code, frame.offset); }

py::tuple codeAndLine(const CommtraceFrame& frame) {
  return py::make_tuple(py::handle(reinterpret_cast<PyObject*>(frame.code)), lineOf(frame));
}

// Python may let another thread in, so no iterator is held across the question.
template <class Value, class Question>
Value remembered(std::unordered_map<uint64_t, Value>& answers, uint64_t key, Question&& question) {
  if (const auto found = answers.find(key); found != answers.end()) {
    return found->second;
  }
  Value answer = question();
  return answers[key] = std::move(answer);
}

}  // namespace

CallStack::CallStack(Session& session) {
  count_ = commtraceOwnFrames(frames_.data(), frames_.size());
  uint64_t key = count_;
  for (size_t depth = 0; depth < count_; ++depth) {
    key = mixHash(key, keyOf(frames_[depth], frames_[depth].offset));
  }
  bool full = false;
  {
    const Lock lock;
    if (const auto found = session.stacks.known.find(key); found != session.stacks.known.end()) {
      info_ = found->second;
      return;
    }
    full = runsPython() && session.stacks.known.size() >= kMostStacks;
  }
  const auto question = [&](py::handle describer) {
    if (full) {
      Lock(), session.stacks = Stacks();
      describer.attr("forget_stacks")();
    }
    return describe(session, describer);
  };
  info_ = std::make_shared<StackInfo>(runsPython() ? session.describer.ask(question).value_or(StackInfo())
                                                   : StackInfo());
  const Lock lock;
  session.stacks.known[key] = info_;
}

py::list CallStack::firstArguments() const {
  py::list arguments;
  for (size_t depth = count_; depth-- > 0;) {
    PyObject* first =
        frames_[depth].code->co_argcount > 0 ? commtraceFrameLocal(&frames_[depth], 0) : nullptr;
    if (first != nullptr) {
      arguments.append(py::handle(first));
    }
  }
  return arguments;
}

StackInfo CallStack::describe(Session& session, py::handle describer) const {
  Stacks& stacks = session.stacks;
  std::vector<const CommtraceFrame*> userFrames;
  // The shape leaves out the user's lines, and every frame beyond the user's outermost call into torch.
  // It goes by lines, because a call's offset moves whenever the interpreter specialises it anew.
  uint64_t running = 0;
  uint64_t shape = 0;
  bool inTorch = true;
  for (size_t depth = 0; depth < count_; ++depth) {
    const CommtraceFrame& frame = frames_[depth];
    const Role role = remembered(stacks.roles, keyOf(frame, 0), [&] {
      return describer.attr("role")(py::handle(reinterpret_cast<PyObject*>(frame.code))).cast<Role>();
    });
    running = mixHash(running + 1, keyOf(frame, role == Role::User ? 0 : lineOf(frame)));
    inTorch |= role == Role::Torch || role == Role::Boundary;
    shape = inTorch ? running : shape;
    inTorch &= role != Role::User;
    if (role == Role::Boundary) {
      break;
    }
    if (role == Role::User && userFrames.size() < kMostUserFrames) {
      userFrames.push_back(&frame);
    }
  }

  StackInfo info;
  if (const auto found = stacks.shapes.find(shape); found != stacks.shapes.end()) {
    info = found->second;
  } else {
    py::list frames;
    for (size_t depth = 0; depth < count_; ++depth) {
      frames.append(codeAndLine(frames_[depth]));
    }
    info = describer.attr("stack")(frames).cast<StackInfo>();
    // A refiner may use what the shape leaves out.
    if (info.refiner < 0) {
      stacks.shapes[shape] = info;
    }
  }

  std::vector<int64_t> row;
  for (const CommtraceFrame* frame : userFrames) {
    const auto [function, code, place] = remembered(stacks.lines, keyOf(*frame, lineOf(*frame)), [&] {
      return describer.attr("line")(*codeAndLine(*frame)).cast<std::array<Id, 3>>();
    });
    if (row.empty()) {
      row = {function, code};
    }
    row.push_back(place);
  }
  info.stack = row.empty() ? 0 : session.definitions.intern(Lock(), format::Definition::Stack, bytesOf(row));
  return info;
}

}  // namespace commtrace
