#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "journal/journal.h"

namespace commtrace {

// A thread that shows the process to be alive, and saves its Python stacks and its use of the CPU and of
// files when it makes no progress. It takes the tracer's lock, so it must not be destroyed under it.
class Heartbeat {
 public:
  explicit Heartbeat(Journal& journal);
  ~Heartbeat();

 private:
  void run();
  void beat();
  void saveStacks(int64_t time);
  void saveSamples(int64_t time);

  Journal& journal_;
  uint64_t progress_ = 0;
  int64_t progressTime_;
  int64_t patience_;
  std::map<int64_t, uint64_t> earlyStackBytes_;
  int64_t sampleTime_ = 0;
  // The latest few, oldest first. They are written over, so that a long hang pushes nothing out.
  std::deque<Slot<format::Sample>> samples_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace commtrace
