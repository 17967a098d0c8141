#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "journal/journal.h"

namespace commtrace {

// A thread that shows the process to be alive, and saves its Python stacks when it makes no progress.
// It takes the tracer's lock, so it must not be destroyed under it.
class Heartbeat {
 public:
  explicit Heartbeat(Journal& journal);
  ~Heartbeat();

 private:
  void run();
  void beat();

  Journal& journal_;
  uint64_t progress_ = 0;
  int64_t progressTime_;
  int64_t patience_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace commtrace
