#include "tally.h"

#include <fstream>
#include <map>
#include <mutex>
#include <string_view>

#include "job.h"

namespace {

struct Tally {
  std::mutex mutex;
  std::map<std::pair<pid_t, std::string_view>, long> counts;
};

// Null unless it was asked for. Never destroyed, because threads call CUDA while the process exits.
Tally* theTally() {
  static Tally* const instance = setting("MOCK_GPU_TALLY", "0") == "1" ? new Tally : nullptr;
  return instance;
}

}  // namespace

void tally(const char* function) {
  if (Tally* calls = theTally()) {
    thread_local const pid_t thread = gettid();
    const std::lock_guard lock(calls->mutex);
    ++calls->counts[{thread, function}];
  }
}

// Runs at exit, and whenever the job wants the counts so far.
extern "C" [[gnu::destructor]] void mockGpuWriteTally() {
  Tally* calls = theTally();
  if (!calls) {
    return;
  }
  const std::lock_guard lock(calls->mutex);
  // A child that inherits the rank, and never uses CUDA, must not replace its parent's file.
  if (calls->counts.empty()) {
    return;
  }
  std::ofstream file(processLog("calls"));
  for (const auto& [key, count] : calls->counts) {
    file << R"({"thread":)" << key.first << R"(,"name":")" << key.second << R"(","count":)" << count << "}\n";
  }
}
