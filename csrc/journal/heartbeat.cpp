#include "journal/heartbeat.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/own_thread.h"
#include "python/thread_stacks.h"

namespace commtrace {

Heartbeat::Heartbeat(Journal& journal)
    : journal_(journal),
      progressTime_(now()),
      patience_(journal.options().stallAfter),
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
    if (journal_.file()->progress != progress_) {
      progress_ = journal_.file()->progress;
      progressTime_ = time;
      patience_ = journal_.options().stallAfter;
    }
  }
  if (patience_ > 0 && time - progressTime_ >= patience_) {
    // Saved again now and then, in case the rank has moved on, but too rarely to push records out.
    patience_ *= 2;
    const std::string stacks = readThreadStacks();
    const Lock lock;
    journal_.attach(format::Attachment::Stacks, time, stacks);
  }
}

}  // namespace commtrace
