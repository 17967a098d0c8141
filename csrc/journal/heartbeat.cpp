#include "journal/heartbeat.h"

#include <algorithm>

#include "base/clock.h"
#include "base/lock.h"
#include "base/own_thread.h"
#include "journal/usage.h"
#include "python/thread_stacks.h"

namespace commtrace {
namespace {

// Soon enough for a watchdog to have two stacks to compare after a few seconds.
constexpr int64_t kFirstStacks = 2'000'000'000;
constexpr int64_t kSamplePeriod = 1'000'000'000;
// They fit the smallest chunk, which is then never full, and so never reused.
constexpr size_t kMostSamples = 64;

}  // namespace

Heartbeat::Heartbeat(Journal& journal)
    : journal_(journal),
      progressTime_(now()),
      patience_(std::min(journal.options().stallAfter, kFirstStacks)),
      thread_([this] { run(); }) {}

Heartbeat::~Heartbeat() {
  {
    const std::lock_guard<std::mutex> guard(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Heartbeat::run() {
  beginOwnThread("commtrace");
  const std::chrono::nanoseconds period(journal_.options().heartbeatPeriod);
  std::unique_lock<std::mutex> guard(mutex_);
  while (!wake_.wait_for(guard, period, [this] { return stopping_; })) {
    guard.unlock();
    try {
      beat();
    } catch (const std::exception& error) {
      const Lock lock;
      journal_.stop(error.what());
    }
    guard.lock();
  }
}

void Heartbeat::beat() {
  const int64_t time = now();
  {
    const Lock lock;
    journal_.checkMapping();
    if (!journal_.file()->writable) {
      return;
    }
    journal_.updateHeader([&](format::Header& header) { header.heartbeat = time; });
    journal_.preserve();
    if (journal_.file()->progress != progress_) {
      progress_ = journal_.file()->progress;
      progressTime_ = time;
      patience_ = std::min(journal_.options().stallAfter, kFirstStacks);
    }
  }
  const int64_t stallAfter = journal_.options().stallAfter;
  if (patience_ > 0 && time - progressTime_ >= patience_) {
    saveStacks(time);
    // Saved again now and then, in case the rank has moved on, but too rarely to push records out.
    patience_ = patience_ < stallAfter ? std::min(2 * patience_, stallAfter) : 2 * patience_;
  }
  const int64_t samplePeriod = stallAfter > 0 ? std::min(stallAfter, kSamplePeriod) : kSamplePeriod;
  if (time - std::max(progressTime_, sampleTime_) >= samplePeriod) {
    saveSamples(time);
  }
}

void Heartbeat::saveStacks(int64_t time) {
  // A job whose every step has a long quiet stretch must not fill its journal with stacks. Each length of
  // stretch has its own share, so that the usual ones leave some for a hang.
  const bool isEarly = patience_ < journal_.options().stallAfter;
  auto& spent = earlyStackBytes_[isEarly ? patience_ : 0];
  if (isEarly && spent > journal_.options().maxSize / 64) {
    return;
  }
  const std::string stacks = readThreadStacks();
  spent += stacks.size();
  const Lock lock;
  journal_.attach(format::Attachment::Stacks, time, stacks);
}

void Heartbeat::saveSamples(int64_t time) {
  sampleTime_ = time;
  const auto samples = sampleUsage(time);
  const Lock lock;
  for (const format::Sample& sample : samples) {
    if (samples_.size() < kMostSamples) {
      samples_.push_back(journal_.append(sample));
    } else {
      samples_.push_back(samples_.front());
      samples_.pop_front();
      samples_.back().update([&](format::Sample& oldest) { oldest = sample; });
    }
  }
}

}  // namespace commtrace
