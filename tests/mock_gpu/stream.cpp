#include "stream.h"

#include <thread>
#include <utility>

#include "job.h"

namespace {
auto& streamsMutex = *new std::mutex;
auto& streams = *new std::vector<Stream*>;
// The nodes of a graph reach the device together.
thread_local long graphLaunchNs = 0;
}  // namespace

void StreamClock::advanceTo(long ns) {
  if (ns > now_) {
    now_ = ns;
    sleepNs(ns - unixNs());
  }
}

Stream* Stream::create() {
  const std::lock_guard lock(streamsMutex);
  return streams.emplace_back(new Stream);
}

Stream& Stream::of(void* handle) {
  static Stream& defaultStream = *create();
  // Null, cudaStreamLegacy and cudaStreamPerThread.
  const bool isDefault = reinterpret_cast<size_t>(handle) <= 2;
  return isDefault ? defaultStream : *static_cast<Stream*>(handle);
}

std::vector<Stream*> Stream::all() {
  const std::lock_guard lock(streamsMutex);
  return streams;
}

long Stream::queueTime() { return graphLaunchNs ? graphLaunchNs : unixNs(); }

void Stream::launch(Node node) {
  if (Graph* graph = capture) {
    graph->nodes.push_back(std::move(node));
  } else {
    node(*this);
  }
}

void Stream::launch(const Graph& graph) {
  graphLaunchNs = unixNs();
  for (const Node& node : graph.nodes) {
    launch(node);
  }
  graphLaunchNs = 0;
}

void Stream::push(Task task, long queuedNs) {
  if (capture) {
    return launch([task](Stream& stream) { stream.push(task); });
  }
  const std::lock_guard lock(mutex_);
  if (!std::exchange(started_, true)) {
    std::thread([this] { run(); }).detach();
  }
  tasks_.emplace_back(queuedNs, std::move(task));
  changed_.notify_all();
}

Mark Stream::mark() {
  const auto mark = std::make_shared<std::atomic<long>>(0);
  push([mark](StreamClock& clock) {
    *mark = clock.now();
    mark->notify_all();
  });
  return mark;
}

bool Stream::isIdle() {
  const std::lock_guard lock(mutex_);
  return tasks_.empty();
}

void Stream::synchronize() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return tasks_.empty(); });
}

void Stream::run() {
  StreamClock clock;
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return !tasks_.empty(); });
    // Its place in the queue is kept until it ends, so that the stream does not look idle.
    const auto [queuedNs, task] = std::move(tasks_.front());
    lock.unlock();
    clock.advanceTo(queuedNs);
    task(clock);
    lock.lock();
    tasks_.pop_front();
    changed_.notify_all();
  }
}
