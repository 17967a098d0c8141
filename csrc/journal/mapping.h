// A part of a file, mapped so that losing it cannot kill the job. A store to a page that has been cut off the
// file is a SIGBUS. A handler then puts plain memory in the mapping's place, and marks the file as faulted.
#pragma once

#include "journal/file.h"

namespace commtrace {

class Mapping {
 public:
  // Throws std::system_error.
  Mapping(File& file, uint64_t offset, size_t size);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  char* data() const { return data_; }

  // Puts the handler in front of any that the job has installed since, as faulthandler.enable() does. The
  // job's still gets every SIGBUS that is not the tracer's. The caller holds the tracer's lock.
  static void keepHandlerFirst();

  struct Entry;

 private:
  Entry* entry_;
  char* data_;
};

}  // namespace commtrace
