#pragma once

#include <Python.h>

#include <unordered_map>

namespace commtrace {

// False once the object has died. Needs the GIL.
inline bool isAlive(PyObject* weak) { return reinterpret_cast<PyWeakReference*>(weak)->wr_object != Py_None; }

// Values by the identity of Python objects, which it does not keep alive. It runs no Python code, so it may
// be used under the tracer's lock. Every member but `peek` needs the GIL.
template <class Value>
class WeakMap {
 public:
  Value* find(PyObject* object) {
    const auto found = entries_.find(object);
    return found != entries_.end() && isAlive(found->second.weak) ? &found->second.value : nullptr;
  }

  // For an object that is known to be alive, or whose last value will do.
  Value* peek(const void* object) {
    const auto found = entries_.find(object);
    return found != entries_.end() ? &found->second.value : nullptr;
  }

  // Takes over `weak`, a reference to `object`. The caller makes it, since that can start a collection.
  Value& insert(PyObject* object, PyObject* weak, Value value) {
    if (entries_.size() >= sweepAt_) {
      removeIf([](PyObject* reference) { return !isAlive(reference); });
      sweepAt_ = 2 * entries_.size() + 64;
    }
    Entry& entry = entries_[object];
    Py_XDECREF(entry.weak);
    entry = {weak, std::move(value)};
    return entry.value;
  }

  void clear() {
    removeIf([](PyObject*) { return true; });
  }

 private:
  struct Entry {
    PyObject* weak = nullptr;
    Value value{};
  };

  template <class Test>
  void removeIf(Test test) {
    std::erase_if(entries_, [&](const auto& pair) {
      const bool removed = test(pair.second.weak);
      if (removed) {
        Py_DECREF(pair.second.weak);
      }
      return removed;
    });
  }

  std::unordered_map<const void*, Entry> entries_;
  size_t sweepAt_ = 64;
};

}  // namespace commtrace
