// One collective, from its issue to its end. It holds no tensor and no Work, so anything may hold it.
#pragma once

#include <atomic>
#include <bit>
#include <memory>
#include <optional>
#include <string>

#include "base/maps.h"
#include "base/mix_hash.h"
#include "causes/redistribution.h"
#include "collectives/sites.h"
#include "graphs/graph.h"
#include "session/recording.h"

namespace commtrace {

class Call {
 public:
  // Publishes the record, or in a capture adds the call to the graph.
  // `processGroup` may be null, and `ownSeq` is given, for a custom collective.
  COMMTRACE_HOT Call(Session& session, const CallStack& stack, const Message& message,
                     std::shared_ptr<const Group> group, c10d::ProcessGroup* processGroup,
                     std::optional<int64_t> ownSeq);

  const Group& group() const { return *group_; }
  const Site& site() const { return site_; }
  int64_t seq() const { return seqs_.empty() ? -1 : seqs_.front(); }
  // Equal for calls that use the same connections: NCCL chooses its algorithm by the order of their size.
  uint64_t kind() const { return mixHash(wordOf(site_.id, std::bit_width(numel_)), peer_); }
  int64_t returnTime() const { return returned_; }
  // When the host learnt of its end, or 0. It stays 0 for a call that the device times.
  int64_t endTime() const { return ended_; }
  Id cause() const { return cause_; }
  const Rows<format::Collective>& rows() const { return rows_; }
  // Null unless the call was only captured. It then has no rows, and nothing that it is told has any effect.
  Graph* graph() const { return graph_.get(); }
  int positionInGraph() const { return positionInGraph_; }
  // The redistribution that the compiler inlined here, or null.
  const Layout* compiledLayout() const { return compiled_ ? &compiled_->layout() : nullptr; }

  // The backend's function has returned. A null Work from a host backend means that the call is also `over`.
  void returned(bool over);
  // The backend's function threw. Unless it `tookPart`, its peers never saw the call, which so has no `seq`.
  COMMTRACE_RARE void threw(std::string_view error, bool tookPart);

  void waitBegan(int64_t time);
  void waitEnded(int64_t began, int64_t time);
  // A wait that was over as soon as it began.
  void passed(int64_t time);
  // In one trace, or with null in all.
  void abandoned(const Lock&, const Recording* only);
  void sourceFound(int member);

  // The first end stands, but a success replaces a failure, since a wait that timed out can be tried again.
  // `time` is 0 if unknown.
  void done(int64_t time, bool exact);
  COMMTRACE_RARE void failed(std::string_view error);

  void startedOnDevice(int64_t time, uint16_t stream);
  // `spanExact` says that the time from the start is the collective's own on the device.
  void doneOnDevice(int64_t time, bool spanExact, bool endExact);

 private:
  void publish(const Lock& lock, Session& session, const format::Collective& record, const Message& message,
               std::optional<int64_t> ownSeq, const Redistribution* redistribution, bool afterOptimizer);
  COMMTRACE_RARE void tellObservers(Session& session, const Message& message) const;
  // Null for a receive whose source is not known yet.
  int64_t* counterIn(Recording& recording) const;
  // For a send or receive, or a trace that has only just begun.
  COMMTRACE_APART int64_t* rareCounterIn(Recording& recording) const;
  void leaveBackend(const Lock& lock, bool failed);
  void markDone(const Lock& lock, int64_t time, uint32_t flags);

  template <class Change>
  void update(const Lock&, Change&& change) const {
    for (const auto& row : rows_) {
      row.slot.update(change);
    }
  }

  std::shared_ptr<const Group> group_;
  Site site_;
  Op op_;
  int64_t peer_;
  uint64_t numel_;
  bool isAsync_, timedInPart_;
  Id cause_ = 0;
  int64_t issued_ = 0;
  int64_t returned_ = 0;
  std::atomic<int64_t> ended_{0};
  Rows<format::Collective> rows_;
  c10::SmallVector<int64_t, 1> seqs_;
  std::shared_ptr<Redistribution> compiled_;
  std::shared_ptr<Graph> graph_;
  int positionInGraph_ = -1;
};

using Calls = c10::SmallVector<std::shared_ptr<Call>, 1>;

}  // namespace commtrace
