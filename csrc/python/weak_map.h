#pragma once

#include <Python.h>

#include "base/hot_path.h"
#include "base/maps.h"

namespace commtrace {

// Null, and no error, for an object that allows none.
inline PyObject* weakReferenceOrNull(PyObject* object) {
  PyObject* weak = PyWeakref_NewRef(object, nullptr);
  if (weak == nullptr) {
    PyErr_Clear();
  }
  return weak;
}

// False once the object has died.
inline bool isAlive(PyObject* weak) { return reinterpret_cast<PyWeakReference*>(weak)->wr_object != Py_None; }

// Values by the identity of Python objects, which it does not keep alive. It runs no Python code, so it may
// be used under the tracer's lock. Changing it needs the GIL, and `insert` moves the values.
template <class Value>
class WeakMap {
 public:
  // `object` must be alive. The entry of an earlier one at its address does not count.
  Value* find(PyObject* object) {
    Entry* entry = valueOf(entries_, object);
    return entry && isAlive(entry->weak) ? &entry->value : nullptr;
  }

  // For an object that is known to be alive, or whose last value will do.
  Value* peek(const void* object) {
    Entry* entry = valueOf(entries_, object);
    return entry ? &entry->value : nullptr;
  }

  // Takes over `weak`, a reference to `object`. The caller makes it, since that can start a collection.
  COMMTRACE_RARE Value& insert(PyObject* object, PyObject* weak, Value value) {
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
    eraseIf(entries_, [&](const Entry& entry) {
      const bool removed = test(entry.weak);
      if (removed) {
        Py_DECREF(entry.weak);
      }
      return removed;
    });
  }

  FlatMap<const void*, Entry> entries_;
  size_t sweepAt_ = 64;
};

}  // namespace commtrace
