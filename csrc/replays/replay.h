// One launch of a captured graph. It writes one record, whatever the graph holds.
#pragma once

#include "device/device.h"
#include "graphs/graph.h"

namespace commtrace {

class Session;

class Replay final : public Watched, public std::enable_shared_from_this<Replay> {
 public:
  // Publishes the record. To be made just before CUDA gets the graph.
  Replay(Session& session, std::shared_ptr<Graph> graph, void* stream);
  // With CUDA's status.
  void launched(int status);

  bool progress(const DeviceClock& estimate, LaneHistory& lane) override;
  void endUntimed() override;
  void aborted(const void* communicator) override;

 private:
  void publish(Session& session);
  // The start and end of each call, with 0 for what is not known. Empty once a later replay has been
  // launched.
  std::vector<int64_t> readCallTimes(const DeviceClock& clock) const;
  void attachCallTimes(const DeviceClock& clock);
  void fail(std::string_view error);

  template <class Change>
  void update(const Lock&, Change&& change) const {
    for (const auto& row : rows_) {
      row.slot.update(change);
    }
  }

  const std::shared_ptr<Graph> graph_;
  const std::shared_ptr<Device> device_;
  const c10::Stream stream_;
  Rows<format::Replay> rows_;
  uint64_t number_ = 0;
  std::shared_ptr<Mark> start_, end_;
  std::atomic<bool> failed_{false};
  // For the polling thread.
  int64_t lastRead_ = 0;
  int64_t timesAttached_ = 0;
};

}  // namespace commtrace
