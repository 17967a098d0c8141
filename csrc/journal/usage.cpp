#include "journal/usage.h"

#include <fcntl.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <string>

#include "base/clock.h"

namespace commtrace {
namespace {

struct Transferred {
  int64_t read = -1, written = -1;
  int64_t readToLearnIt = 0;  // which `read` does not count yet
};

Transferred readTransferred(const std::string& path) {
  Transferred bytes;
  if (const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC); file >= 0) {
    char text[512] = {};
    const ssize_t length = read(file, text, sizeof(text) - 1);
    close(file);
    if (std::sscanf(text, "rchar: %" SCNd64 " wchar: %" SCNd64, &bytes.read, &bytes.written) != 2) {
      return {};
    }
    bytes.readToLearnIt = length;
  }
  return bytes;
}

int64_t cpuTimeOfThread(pid_t thread) {
  // The kernel's name for a thread's clock, which pthread_getcpuclockid would give for its pthread_t.
  const auto clock = static_cast<clockid_t>(~static_cast<uint32_t>(thread) << 3 | 6);
  const int64_t time = readClock(clock);
  return time > 0 ? time : -1;
}

}  // namespace

std::array<format::Sample, 2> sampleUsage(int64_t time) {
  const pid_t mainThread = getpid();
  const Transferred main = readTransferred("/proc/self/task/" + std::to_string(mainThread) + "/io");
  const Transferred own = readTransferred("/proc/thread-self/io");
  Transferred all = own.read < 0 ? own : readTransferred("/proc/self/io");
  if (all.read >= 0) {
    all.read -= own.read + own.readToLearnIt;
    all.written -= own.written;
  }
  const int64_t cpu = readClock(CLOCK_PROCESS_CPUTIME_ID) - readClock(CLOCK_THREAD_CPUTIME_ID);
  return {
      {{time, cpu, all.read, all.written, 0, 0},
       {time, cpuTimeOfThread(mainThread), main.read, main.written, static_cast<uint32_t>(mainThread), 0}}};
}

}  // namespace commtrace
