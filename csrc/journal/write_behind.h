// A thread that makes every system call for a file that is remote or not mapped, so that a slow file server
// holds up nothing else. It ends by itself after the journal has, and is never joined.
#pragma once

#include <condition_variable>
#include <mutex>

#include "journal/file.h"

namespace commtrace {

class WriteBehind {
 public:
  // A remote file is pushed to its server every `syncPeriod` nanoseconds.
  static std::shared_ptr<WriteBehind> start(std::shared_ptr<File> file, int64_t syncPeriod);

  // Returns once all changes so far are in the file, or false if the file system has stopped answering. The
  // caller must not hold the tracer's lock.
  bool flush();

 private:
  explicit WriteBehind(std::shared_ptr<File> file) : file_(std::move(file)) {}

  void run(int64_t syncPeriod);
  // False once nothing more will come.
  bool writeChanges();
  void fail(int error);

  const std::shared_ptr<File> file_;
  std::mutex mutex_;
  std::condition_variable wanted_, written_;
  uint64_t roundsWanted_ = 0, roundsDone_ = 0;
  std::atomic<uint64_t> writes_{0};
  uint64_t endWritten_ = 0;
};

}  // namespace commtrace
