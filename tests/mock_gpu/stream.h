// A device made of host threads. Each stream runs its tasks in order, and a graph is a list of nodes.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

// The time at which a stream reached some point, or 0 until then.
using Mark = std::shared_ptr<std::atomic<long>>;

inline long await(const Mark& mark) {
  if (!mark) {
    return 0;
  }
  mark->wait(0);
  return *mark;
}

// A stream's time. A device is never descheduled, so the time comes from when each task was queued and how
// long it takes. The stream's thread may fall behind that time, but it never runs ahead.
class StreamClock {
 public:
  long now() const { return now_; }
  void advanceTo(long ns);

 private:
  long now_ = 0;
};

class Stream;

// Runs on a stream's thread.
using Task = std::function<void(StreamClock&)>;

// Runs on the host, and queues its tasks on the stream that the graph is launched in.
using Node = std::function<void(Stream&)>;

struct Graph {
  std::vector<Node> nodes;
};

// Never destroyed, because its thread outlives main.
class Stream {
 public:
  static Stream* create();
  static Stream& of(void* handle);
  static std::vector<Stream*> all();
  // The time at which a task that this thread pushes now counts as queued.
  static long queueTime();

  // Runs the node now, or during a capture at each later launch.
  void launch(Node node);
  void launch(const Graph& graph);
  void push(Task task, long queuedNs = queueTime());
  Mark mark();
  bool isIdle();
  void synchronize();

  std::atomic<Graph*> capture = nullptr;

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<long, Task>> tasks_;  // each with its queue time
  bool started_ = false;
};
