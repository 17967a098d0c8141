#include "causes/spans.h"

#include <algorithm>
#include <limits>

#include "causes/cause.h"
#include "causes/cause_tables.h"
#include "session/session.h"

namespace commtrace {
namespace {

// The youngest generation is collected all the time, and far faster than this.
constexpr int64_t kNotableCollection = 500'000;
constexpr size_t kMostCodeKept = 1 << 16;

std::string utf8Of(PyObject* text) {
  // A path need not be valid Unicode.
  const auto bytes =
      py::reinterpret_steal<py::object>(PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace"));
  if (!bytes) {
    PyErr_Clear();
    return {};
  }
  return PyBytes_AS_STRING(bytes.ptr());
}

// -1 for anything but a number that fits.
template <class Number>
Number indexFrom(PyObject* value) {
  int overflow = 0;
  const long number = value && PyLong_Check(value) ? PyLong_AsLongAndOverflow(value, &overflow) : -1;
  return number >= 0 && number <= std::numeric_limits<Number>::max() ? static_cast<Number>(number) : -1;
}

format::Span spanFrom(format::SpanKind kind, Id line, Id module) {
  return {0, 0, line, module, 0, nativeThreadId(), -1, -1, kind, 0};
}

void addSpan(const Lock& lock, Session& session, const format::Span& span) {
  for (const auto& recording : session.recordings) {
    recording->addSpan(lock, span);
  }
}

COMMTRACE_RARE void addCollection(int64_t start, int64_t end) {
  if (const auto session = Session::currentUnderGil()) {
    session->guard([&] {
      const Id line = session->part<CauseTables>().spanSources.read(*session).line;
      format::Span span = spanFrom(format::SpanKind::Collection, line, 0);
      span.start = start;
      span.end = end;
      addSpan(Lock(), *session, span);
    });
  }
}

PyObject* onCollection(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  // Python runs one collection at a time.
  static int64_t start = 0;
  const int64_t time = now();
  if (count > 0 && PyUnicode_Check(arguments[0]) &&
      PyUnicode_CompareWithASCIIString(arguments[0], "start") == 0) {
    start = time;
  } else if (const int64_t began = std::exchange(start, 0);
             began != 0 && time - began >= kNotableCollection) {
    addCollection(began, time);
  }
  Py_RETURN_NONE;
}

}  // namespace

bool SpanSources::isUsers(std::string_view file) const {
  const auto longest = [&](const std::vector<std::string>& roots) {
    size_t length = 0;
    for (const std::string& root : roots) {
      length = file.starts_with(root) ? std::max(length, root.size()) : length;
    }
    return length;
  };
  return longest(libraryRoots) <= longest(packageRoots);
}

SpanSources::Source SpanSources::read(Session& session) const {
  CommtraceFrame frames[kCommtraceMostFrames];
  const int count = static_cast<int>(commtraceOwnFrames(frames));
  Source source;
  for (int depth = 0; depth < count; ++depth) {
    PyCodeObject* code = frames[depth].code;
    const auto isNamed = [&](const std::string& name) {
      return PyUnicode_CompareWithASCIIString(code->co_name, name.c_str()) == 0;
    };
    if (source.stageDepth < 0 && code->co_argcount >= 2 && std::ranges::any_of(stageMethods, isNamed)) {
      source.stageDepth = depth;
    }
    if (source.line != 0) {
      continue;
    }
    if (const std::string file = utf8Of(code->co_filename); isUsers(file)) {
      const int line = PyCode_Addr2Line(code, frames[depth].offset);
      source.line = session.definitions.string(
          Lock(), file + ":" + std::to_string(line > 0 ? line : code->co_firstlineno));
    }
  }
  return source;
}

SpanSources::Source SpanSources::remembered(Session& session, const CommtraceStackKey& key) {
  const Source* known = valueOf(known_, key.hash);
  return known ? *known : learn(session, key.hash);
}

SpanSources::Source SpanSources::learn(Session& session, uint64_t hash) {
  if (code_.size() >= kMostCodeKept) {
    releasePython();
  }
  const Source source = read(session);
  // A span can begin in a session that another thread has just closed.
  if (Session::currentUnderGil().get() == &session) {
    CommtraceFrame frames[kCommtraceMostFrames];
    for (size_t depth = commtraceOwnFrames(frames); depth-- > 0;) {
      code_.push_back(Py_NewRef(reinterpret_cast<PyObject*>(frames[depth].code)));
    }
    known_[hash] = source;
  }
  return source;
}

void SpanSources::releasePython() {
  known_.clear();
  for (PyObject* code : std::exchange(code_, {})) {
    Py_DECREF(code);
  }
}

void Span::begin(Session& session, format::SpanKind kind, Id module) {
  const CommtraceStackKey key = commtraceStackKey(EnclosingStack::current());
  const auto [line, stageDepth] = session.part<CauseTables>().spanSources.remembered(session, key);
  record_ = spanFrom(kind, line, module);
  if (stageDepth >= 0) [[unlikely]] {
    const py::object stage =
        attributeOrNull(commtraceFrameLocal(key.frame, stageDepth, 0), kAttribute.stageIndex);
    record_.stage = indexFrom<int16_t>(stage.ptr());
    record_.microbatch = stage ? indexFrom<int32_t>(commtraceFrameLocal(key.frame, stageDepth, 1)) : -1;
  }
  open_ = true;
  record_.start = now();
}

void Span::write(const Lock& lock, Session& session) {
  open_ = false;
  record_.end = now();
  addSpan(lock, session, record_);
}

py::object collectionCallback() {
  static PyMethodDef definition{"commtrace_collection",
                                reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(onCollection)),
                                METH_FASTCALL, nullptr};
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, nullptr));
}

}  // namespace commtrace
