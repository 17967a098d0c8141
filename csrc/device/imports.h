// Puts the tracer between one of torch's libraries and the functions that it imports. CUDA and NCCL are found
// this way at run time, so the tracer needs neither their headers nor their toolkit.
#pragma once

#include <link.h>

#include <string_view>
#include <unordered_map>

namespace commtrace {

// The function of that name as `library` would bind it. Null if the library is not loaded, or has none.
void* addressIn(const char* library, const char* name);

template <class Function>
Function* functionIn(const char* library, const char* name) {
  return reinterpret_cast<Function*>(addressIn(library, name));
}

class Imports {
 public:
  // A library that is not loaded imports nothing.
  explicit Imports(const char* library);

  // Sends the library's calls of `name` to `replacement` for good, having stored in `original` where they
  // went before. False if the library does not import it.
  template <class Function>
  bool redirect(const char* name, Function*& original, Function* replacement) const {
    void* const target = targetOf(name);
    if (target != nullptr && original == nullptr) {
      original = reinterpret_cast<Function*>(target);
    }
    return target != nullptr && overwrite(name, reinterpret_cast<void*>(replacement));
  }

 private:
  void read(const dl_phdr_info& object);
  void* targetOf(const char* name) const;
  bool overwrite(const char* name, void* replacement) const;

  const char* library_;
  // The entries of its global offset table, by symbol.
  std::unordered_multimap<std::string_view, void**> slots_;
  uintptr_t readOnlyBegin_ = 0, readOnlyEnd_ = 0;
};

}  // namespace commtrace
