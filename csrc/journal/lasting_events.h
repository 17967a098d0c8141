// The latest event on each subject. One still holds when its chunk is dropped, so it is then written again.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

namespace commtrace {

class LastingEvents {
 public:
  // Events that would take it beyond `capacity` bytes are not kept.
  explicit LastingEvents(size_t capacity) : capacity_(capacity) {}

  // To be told of the chunks of attachments.
  void chunkBegun() { ++begun_; }
  void chunkDropped() { ++dropped_; }

  // To be called just before the event is first written.
  void keep(const std::string& subject, int64_t time, const std::string& value) {
    if (const auto earlier = events_.extract(subject)) {
      size_ -= earlier.mapped().value.size();
    }
    if (size_ + value.size() <= capacity_) {
      size_ += value.size();
      events_[subject] = {time, value, std::max<uint64_t>(begun_, 1)};
    }
  }

  void rewriteDropped(auto&& write) {
    if (std::exchange(droppedAtLastLook_, dropped_) == dropped_) {
      return;
    }
    for (auto& [_, event] : events_) {
      if (event.chunk <= dropped_) {
        event.chunk = begun_;
        write(event.time, event.value);
      }
    }
  }

 private:
  struct Event {
    int64_t time;
    std::string value;
    uint64_t chunk;  // in which it begins, or the one before; the first is 1
  };

  const size_t capacity_;
  size_t size_ = 0;
  uint64_t begun_ = 0, dropped_ = 0, droppedAtLastLook_ = 0;
  std::map<std::string, Event> events_;
};

}  // namespace commtrace
