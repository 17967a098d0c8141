#include "journal/ledger.h"

#include "journal/varints.h"

namespace commtrace {
namespace {

// How long a record that has ended is given to be waited for, or to be extended.
constexpr int64_t kTimeToSettle = 1'000'000'000;

uint64_t lengthBetween(int64_t start, int64_t end) { return start > 0 && end > start ? end - start : 0; }

uint64_t bytesIn(int64_t elements, uint64_t size) {
  return std::max<int64_t>(static_cast<uint64_t>(elements) * size, 0);
}

}  // namespace

Ledger::Ledger(uint32_t chunkSize, Summaries summaries, size_t mostTotals)
    : summaries(std::move(summaries)),
      collectives_(chunkSize),
      redistributions_(chunkSize),
      replays_(chunkSize),
      streamWaits_(chunkSize),
      totals_(mostTotals) {}

void Ledger::chunkBegun(format::Stream stream, std::shared_ptr<Region> chunk) {
  switch (stream) {
    case format::Stream::Collectives:
      return collectives_.add(std::move(chunk));
    case format::Stream::Redistributions:
      return redistributions_.add(std::move(chunk));
    case format::Stream::Replays:
      return replays_.add(std::move(chunk));
    case format::Stream::StreamWaits:
      return streamWaits_.add(std::move(chunk));
    default:
      return;
  }
}

void Ledger::attached(format::Attachment kind, int64_t key, std::string_view value) {
  if (kind == format::Attachment::Bytes) {
    oddBytes_[key] = numbersIn(value);
  } else if (kind == format::Attachment::ReplayTimes && key >= replays_.next()) {
    replayTimes_[key] = numbersIn(value);
  }
}

void Ledger::stepEnded(const format::Step& step) {
  summaries.endStep(step);
  if (summaries.isCrowded()) [[unlikely]] {
    catchUp(step.end);
  }
}

void Ledger::spanEnded(const format::Span& span) {
  if (span.kind != format::SpanKind::Data || hostHolds_.trains(span.thread)) {
    summaries.reach(span.end);
    summaries.sumsAt(span.step, span.flags,
                     span.end)[Summaries::FirstSpan + static_cast<size_t>(span.kind)] +=
        span.end - span.start;
  }
}

void Ledger::catchUp(int64_t time, const Counts& forced) {
  const auto hasEnded = [](const auto& record) {
    return record.status != format::Status::Pending && !(record.flags & format::kWaiting);
  };
  const auto callIsSettled = [&](const format::Collective& call, bool mayChange) {
    const bool needsNoWait = call.stream != 0 && !catalogue.site(call.site).isAsync;
    const bool expectsNoMore = call.wait != 0 || needsNoWait || (call.flags & format::kAbandoned) ||
                               std::max(call.issue, call.done) < time - kTimeToSettle;
    return !mayChange || (hasEnded(call) && expectsNoMore);
  };
  const auto redistributionIsSettled = [&](const format::Redistribution& redistribution, bool mayChange) {
    return !mayChange || (hasEnded(redistribution) && redistribution.end < time - kTimeToSettle);
  };
  const auto replayIsSettled = [&](const format::Replay& replay, bool mayChange) {
    return !mayChange || hasEnded(replay);
  };
  const auto waitIsSettled = [&](const format::StreamWait& wait, bool mayChange) {
    return wait.collective < collectives_.next() && (!mayChange || wait.reached != 0);
  };
  const auto add = [this](const auto& record, int64_t id) { count(record, id); };
  const auto anyTime = [](const auto&) { return true; };

  summaries.reach(time);
  collectives_.drain(forced.collectives, callIsSettled, hasEnded, add);
  redistributions_.drain(forced.redistributions, redistributionIsSettled, hasEnded, add);
  replays_.drain(forced.replays, replayIsSettled, hasEnded, add);
  streamWaits_.drain(forced.streamWaits, waitIsSettled, anyTime, add);
  // Last, because the least and the most work of a step are fixed when it merges.
  if (summaries.isCrowded()) {
    summaries.thin();
  }
}

void Ledger::count(const format::Collective& call, int64_t id) {
  const Catalogue::Site site = catalogue.site(call.site);
  uint64_t in = bytesIn(call.inNumel, site.elementSize), out = bytesIn(call.outNumel, site.elementSize);
  if (!oddBytes_.empty()) [[unlikely]] {
    if (const auto odd = oddBytes_.extract(id)) {
      in = bytesIn(odd.mapped()[0], 1);
      out = bytesIn(odd.mapped()[1], 1);
    }
  }
  const bool isTimed = !(call.flags & format::kUntimed);
  const uint64_t time = isTimed ? lengthBetween(call.start != 0 ? call.start : call.issue, call.done) : 0;
  const uint64_t blocked = isTimed ? std::max<int64_t>(call.blocked, 0) : 0;

  Totals::Sums& total =
      totals_.at({site.op, call.site, call.peer, call.context, call.flags >> format::kLayoutShift});
  ++total.count;
  total.bytes += std::max(in, out);
  total.inBytes += in;
  total.time += time;
  total.blocked += blocked;
  total.inexact += !isTimed || !(call.flags & format::kDoneExact);

  Summaries::Sums& sums = summaries.sumsAt(call.step, call.flags, call.issue);
  ++sums[Summaries::Calls];
  sums[Summaries::Bytes] += std::max(in, out);
  sums[Summaries::Time] += time;
  sums[Summaries::Blocked] += blocked;
  sums[Summaries::Untimed] += !isTimed || call.done == 0;
  if (isTimed) {
    const Catalogue::Context context = catalogue.context(call.context);
    sums[Summaries::Held] += call.stream == 0 ? hostHolds_.of(call, context)
                                              : deviceHolds_.of(call, id, !site.isAsync && !context.isFsdp);
  }
}

void Ledger::count(const format::Redistribution& redistribution, int64_t) {
  Totals::Sums& total = totals_.at({0, 0, -1, redistribution.context, redistribution.layout});
  ++total.count;
  if (!(redistribution.flags & format::kUntimed)) {
    total.time += lengthBetween(redistribution.start, redistribution.end);
  }
  ++summaries.sumsAt(redistribution.step, redistribution.flags,
                     redistribution.start)[Summaries::Redistributions];
}

void Ledger::count(const format::Replay& replay, int64_t id) {
  const Catalogue::Graph& graph = catalogue.graph(replay.graph);
  const auto attached = replayTimes_.extract(id);
  const bool isTimed = !(replay.flags & format::kUntimed);
  const bool hasTimes = isTimed && attached && attached.mapped().size() == 2 * graph.calls.size();
  const uint64_t length = isTimed ? lengthBetween(replay.start, replay.done) : 0;
  const uint64_t share = length / std::max<size_t>(graph.calls.size(), 1);

  Summaries::Sums& sums = summaries.sumsAt(replay.step, replay.flags, replay.issue);
  std::vector<std::pair<int64_t, int64_t>> stretches;
  for (size_t index = 0; index < graph.calls.size(); ++index) {
    const Catalogue::Graph::Call& call = graph.calls[index];
    const int64_t start = hasTimes ? attached.mapped()[2 * index] : 0;
    const int64_t end = hasTimes ? attached.mapped()[2 * index + 1] : 0;
    const uint64_t in = bytesIn(call.inBytes, 1), bytes = std::max(in, bytesIn(call.outBytes, 1));
    Totals::Sums& total =
        totals_.at({catalogue.site(call.site).op, call.site, call.peer, call.context, call.layout});
    ++total.count;
    total.bytes += bytes;
    total.inBytes += in;
    sums[Summaries::Bytes] += bytes;
    if (start > 0 && start <= end) {
      total.time += end - start;
      sums[Summaries::Time] += end - start;
      stretches.emplace_back(start, end);
    } else {
      total.time += share;
      ++total.inexact;
      ++sums[Summaries::Untimed];
    }
  }
  for (const auto& [layout, context] : graph.redistributions) {
    ++totals_.at({0, 0, -1, context, layout}).count;
  }
  sums[Summaries::Calls] += graph.calls.size();
  sums[Summaries::Redistributions] += graph.redistributions.size();
  sums[Summaries::Replayed] += length;
  // A graph does not tell which of its calls the computation waits for.
  sums[Summaries::Held] += lengthOfUnion(std::move(stretches));
}

void Ledger::count(const format::StreamWait& wait, int64_t) {
  summaries.sumsAt(wait.step, wait.flags, wait.asked)[Summaries::Held] += deviceHolds_.of(wait);
}

Counts Ledger::counted() const {
  return {collectives_.next(), redistributions_.next(), replays_.next(), streamWaits_.next()};
}

int64_t Ledger::completeUntil(int64_t time) const {
  const auto before = [&]<class Record>(const Backlog<Record>& backlog, int64_t Record::* issue) {
    return backlog.oldest() ? backlog.oldest()->*issue - 1 : time;
  };
  return std::min({time, before(collectives_, &format::Collective::issue),
                   before(redistributions_, &format::Redistribution::start),
                   before(replays_, &format::Replay::issue),
                   before(streamWaits_, &format::StreamWait::asked)});
}

std::string Ledger::encodeTotals() const {
  std::string bytes;
  appendVarints(bytes, collectives_.next(), redistributions_.next(), replays_.next());
  totals_.appendTo(bytes);
  return bytes;
}

}  // namespace commtrace
