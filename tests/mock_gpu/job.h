// What the mock takes from the job that it is loaded into: its clock, its settings and its folder.
#pragma once

#include <time.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <string>
#include <thread>

inline long unixNs() {
  timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * 1'000'000'000L + time.tv_nsec;
}

inline void sleepNs(long ns) { std::this_thread::sleep_for(std::chrono::nanoseconds(ns)); }

inline std::string setting(const char* name, const std::string& otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

inline std::string jobFile(const std::string& name) { return setting("MOCK_GPU_DIR", ".") + "/" + name; }

// Such as kernels0.jsonl, or kernels-pid123.jsonl in a process without a rank.
inline std::string processLog(const std::string& stem) {
  return jobFile(stem + setting("RANK", "-pid" + std::to_string(getpid())) + ".jsonl");
}
