#include "replays/replay.h"

#include "causes/cause.h"
#include "causes/cause_tables.h"
#include "device/device.h"
#include "session/session.h"

namespace commtrace {
namespace {

// Takes the graph's share of each count, and gives the first number of each.
std::vector<int64_t> takeSeqs(Recording& recording, const Graph& graph) {
  std::vector<int64_t> firsts;
  for (const Graph::Channel& channel : graph.channels()) {
    SeqCounters& counters = recording.startGroup(channel.group, /*backendSequence=*/-1);
    int64_t& counter = channel.messages ? counters.messages[*channel.messages] : counters.collectives;
    firsts.push_back(std::exchange(counter, counter + channel.calls));
  }
  return firsts;
}

}  // namespace

Replay::Replay(Session& session, std::shared_ptr<Graph> graph, void* stream)
    : graph_(std::move(graph)),
      device_(session.part<Devices>().of(c10::kCUDA)),
      stream_(cuda::streamOf(device_->id(), stream)) {
  publish(session);
  number_ = ++graph_->replays;
  start_ = device_->mark(stream_);
}

void Replay::publish(Session& session) {
  const CallStack stack(session);
  const Lock lock;
  const Cause cause = findCause(lock, session, stack);
  format::Replay record{};
  record.firstTensor = session.part<CauseTables>().tensorIds.reserve(lock, graph_->tensorCount());
  record.graph = graph_->id();
  record.context = cause.context(lock, session);
  record.thread = nativeThreadId();
  record.issue = now();
  for (const auto& recording : session.recordings) {
    Journal& journal = recording->journal;
    format::Replay own = record;
    own.collectivesBefore = journal.nextId<format::Collective>();
    own.redistributionsBefore = journal.nextId<format::Redistribution>();
    own.replayedCollectivesBefore = recording->replayedCollectives.fetch_add(graph_->callCount());
    own.replayedRedistributionsBefore =
        recording->replayedRedistributions.fetch_add(graph_->redistributionCount());
    recording->stamp(lock, own, cause.afterOptimizer);
    journal.attach(format::Attachment::ReplaySeqs, journal.nextId<format::Replay>(),
                   bytesOf(takeSeqs(*recording, *graph_)));
    rows_.push_back({recording, journal.append(own)});
  }
}

void Replay::launched(int status) {
  if (status != 0) {
    return fail("CUDA refused the graph with error " + std::to_string(status));
  }
  end_ = start_ ? device_->mark(stream_) : nullptr;
  end_ ? device_->watch(cuda::handleOf(stream_), shared_from_this()) : endUntimed();
}

std::vector<int64_t> Replay::readCallTimes(const DeviceClock& clock) const {
  if (graph_->replays != number_) {
    return {};
  }
  std::vector<int64_t> times(2 * graph_->callCount());
  std::unordered_map<const void*, int64_t> ends;
  for (const Graph::Span& span : graph_->spans()) {
    int64_t& previousEnd = ends.try_emplace(span.communicator, INT64_MIN).first->second;
    const auto start = DeviceClock::timeAfter(*start_, span.start);
    const auto end = start ? DeviceClock::timeAfter(*start_, span.end) : std::nullopt;
    for (const int call : span.calls) {
      const bool known = start && span.exact && previousEnd != INT64_MAX;
      times[2 * call] =
          known ? clock.toHost(std::min(std::max(*start, previousEnd), end.value_or(INT64_MAX))) : 0;
      times[2 * call + 1] = end ? clock.toHost(*end) : 0;
    }
    previousEnd = end.value_or(INT64_MAX);
  }
  return graph_->replays == number_ ? times : std::vector<int64_t>();
}

void Replay::attachCallTimes(const DeviceClock& clock) {
  lastRead_ = now();
  const std::vector<int64_t> times = readCallTimes(clock);
  const int64_t known = std::ssize(times) - std::ranges::count(times, 0);
  const Lock lock;
  // After an abort, the calls that hung have ends too.
  if (known > timesAttached_ && !failed_) {
    timesAttached_ = known;
    for (const auto& [recording, slot] : rows_) {
      recording->journal.attach(format::Attachment::ReplayTimes, slot.id, bytesOf(times));
    }
  }
}

bool Replay::progress(const DeviceClock& estimate, LaneHistory& lane) {
  if (failed_ || !start_->reached) {
    return failed_;
  }
  const bool over = end_->reached.has_value();
  const DeviceClock clock = estimate.notBefore(lane.endOnHost, *start_->reached);
  if (over) {
    lane.endOnHost = clock.toHost(*end_->reached);
  }
  const bool isNew = lastRead_ == 0;
  lastRead_ = isNew ? now() : lastRead_;
  // If the replay hangs, these show in which call.
  constexpr int64_t kLong = 200'000'000;
  if (over || now() - lastRead_ > kLong) {
    attachCallTimes(clock);
  }
  if (over || isNew) {
    update(Lock(), [&](format::Replay& record) {
      record.start = clock.toHost(*start_->reached);
      record.stream = start_->stream;
      if (over && record.status == format::Status::Pending) {
        record.done = clock.toHost(*end_->reached);
        record.flags |= format::kDoneExact | format::kDeviceTimed;
        format::publish(record.status, format::Status::Done);
      }
    });
  }
  return over;
}

void Replay::endUntimed() {
  if (!failed_) {
    update(Lock(), [](format::Replay& record) { format::publish(record.status, format::Status::Done); });
  }
}

void Replay::aborted(const void* communicator) {
  if (std::ranges::count(graph_->spans(), communicator, &Graph::Span::communicator) > 0) {
    fail(kAbortedError);
  }
}

void Replay::fail(std::string_view error) {
  const Lock lock;
  failed_ = true;
  for (const auto& row : rows_) {
    failPending(row, format::Attachment::ReplayError, error);
  }
}

}  // namespace commtrace
