#include "causes/stacks.h"

#include <pybind11/stl.h>

#include "causes/cause_tables.h"
#include "session/session.h"

namespace commtrace {
namespace {

// A job that generates code as it goes has ever new stacks. At this many, they are all forgotten.
constexpr size_t kMostStacks = 50'000;
constexpr size_t kMostUserFrames = 8;

// `place` is an offset or a line in the frame's code.
uint64_t keyOf(const CommtraceFrame& frame, int place) {
  return reinterpret_cast<uintptr_t>(frame.code) + (static_cast<uint64_t>(place) << 47);
}

py::handle codeOf(const CommtraceFrame& frame) { return reinterpret_cast<PyObject*>(frame.code); }

std::vector<CommtraceFrame> ownFrames() {
  std::vector<CommtraceFrame> frames(kCommtraceMostFrames);
  frames.resize(commtraceOwnFrames(frames.data()));
  return frames;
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

StackInfo describeOwnStack(Session& session, py::handle describer) {
  Stacks& stacks = session.part<CauseTables>().stacks;
  const auto lineOf = [&](const CommtraceFrame& frame) {
    return remembered(stacks.lineNumbers, keyOf(frame, frame.offset),
                      [&] { return PyCode_Addr2Line(frame.code, frame.offset); });
  };
  const std::vector<CommtraceFrame> frames = ownFrames();
  std::vector<const CommtraceFrame*> userFrames;
  // Stacks with one `libraryKey` share Python's description. It leaves out the user's lines, and every frame
  // beyond the user's outermost call into torch. It goes by lines, because a call's offset moves whenever the
  // interpreter specialises it anew.
  uint64_t hashSoFar = 0;
  uint64_t libraryKey = 0;
  bool inTorch = true;
  for (const CommtraceFrame& frame : frames) {
    const CodeOwner owner = remembered(stacks.owners, keyOf(frame, 0), [&] {
      return describer.attr("owner_of")(codeOf(frame)).cast<CodeOwner>();
    });
    hashSoFar = mixHash(hashSoFar + 1, keyOf(frame, owner == CodeOwner::User ? 0 : lineOf(frame)));
    inTorch |= owner == CodeOwner::Torch || owner == CodeOwner::Boundary;
    libraryKey = inTorch ? hashSoFar : libraryKey;
    inTorch &= owner != CodeOwner::User;
    if (owner == CodeOwner::Boundary) {
      break;
    }
    if (owner == CodeOwner::User && userFrames.size() < kMostUserFrames) {
      userFrames.push_back(&frame);
    }
  }

  StackInfo info;
  if (const auto found = stacks.byLibraryKey.find(libraryKey); found != stacks.byLibraryKey.end()) {
    info = found->second;
  } else {
    // Not lineOf(): code beyond a boundary is not kept alive, so its address must not be remembered.
    py::list lines;
    for (const CommtraceFrame& frame : frames) {
      lines.append(py::make_tuple(codeOf(frame), PyCode_Addr2Line(frame.code, frame.offset)));
    }
    std::vector<LocalSlot> variables;
    std::tie(info, variables) =
        describer.attr("stack")(lines).cast<std::pair<StackInfo, std::vector<LocalSlot>>>();
    // A refiner may use what the key leaves out.
    if (info.refiner < 0) {
      stacks.byLibraryKey[libraryKey] = info;
    } else {
      stacks.refinerVariables[info.refiner] = std::move(variables);
    }
  }

  std::vector<SourceLine> lines;
  for (const CommtraceFrame* frame : userFrames) {
    lines.push_back(remembered(stacks.lines, keyOf(*frame, lineOf(*frame)), [&] {
      return describer.attr("line")(codeOf(*frame), lineOf(*frame)).cast<SourceLine>();
    }));
  }
  info.stack = defineStack(session, lines);
  return info;
}

}  // namespace

Id defineStack(Session& session, const std::vector<SourceLine>& lines) {
  if (lines.empty()) {
    return 0;
  }
  const auto [function, code, innermost] = lines.front();
  std::vector<int64_t> row{function, code, innermost};
  for (size_t depth = 1; depth < std::min(lines.size(), kMostUserFrames); ++depth) {
    row.push_back(lines[depth].back());
  }
  return session.definitions.intern(Lock(), format::Definition::Stack, bytesOf(row));
}

CallStack::CallStack(Session& session) : key_(commtraceStackKey(EnclosingStack::current())) {
  if (const Lock lock;
      const StackInfo* known = valueOf(session.part<CauseTables>().stacks.known, key_.hash)) {
    info_ = *known;
    return;
  }
  learn(session);
}

void CallStack::learn(Session& session) {
  const auto question = [&](py::handle describer) {
    if (Lock(), session.part<CauseTables>().stacks.known.size() >= kMostStacks) {
      Lock(), session.part<CauseTables>().stacks = Stacks();
      describer.attr("forget_stacks")();
    }
    return describeOwnStack(session, describer);
  };
  const auto described = runsPython() ? session.describer.ask(question) : StackInfo();
  const Lock lock;
  info_ = described.value_or(StackInfo());
  if (!described) {
    info_.cause = session.definitions.string(lock, "unknown");
  }
  session.part<CauseTables>().stacks.known[key_.hash] = info_;
}

py::list CallStack::firstArguments() {
  py::list arguments;
  for (const CommtraceFrame& frame : ownFrames()) {
    if (PyObject* first = frame.code->co_argcount > 0 ? commtraceFrameLocal(frame.frame, 0, 0) : nullptr) {
      arguments.insert(0, py::handle(first));
    }
  }
  return arguments;
}

}  // namespace commtrace
