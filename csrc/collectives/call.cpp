#include "collectives/call.h"

#include "causes/cause_tables.h"
#include "causes/ddp.h"
#include "collectives/sites.h"
#include "device/device.h"
#include "graphs/graphs.h"
#include "journal/splits.h"
#include "session/session.h"

namespace commtrace {
namespace {

using format::Attachment;
using format::Status;

// Whether the bytes cannot be told from the elements.
bool hasOddBytes(const Message& message) {
  const int64_t size = message.elementSize();
  return ((message.in.bytes - message.in.numel * size) | (message.out.bytes - message.out.numel * size)) != 0;
}

COMMTRACE_APART void attachLists(Journal& journal, int64_t id, const Message& message) {
  if (message.in.splits || message.out.splits) {
    journal.attach(Attachment::Splits, id, packSplits(message.in.splits, message.out.splits));
  }
  if (hasOddBytes(message)) {
    journal.attach(Attachment::Bytes, id, bytesOf(std::array{message.in.bytes, message.out.bytes}));
  }
}

// Notes the backend's own count in each trace that has not met the group yet.
COMMTRACE_RARE void startGroup(Session& session, const Group& group, c10d::ProcessGroup* processGroup,
                               const Message& message) {
  const int64_t sequence =
      processGroup ? backendSequenceOf(*processGroup, message.device.value_or(c10::kCPU).type()) : -1;
  const Lock lock;
  group.tracesMet = session.tracesOpened.load();
  for (const auto& recording : session.recordings) {
    recording->startGroup(group.id, sequence);
  }
}

// The graph that the device's current stream is being captured into, or null.
COMMTRACE_APART std::shared_ptr<Graph> graphCapturing(Session& session, c10::Device device) {
  const auto handle = cuda::graphCapturing(cuda::currentStream(withIndex(device)));
  if (!handle) {
    return nullptr;
  }
  if (auto graph = session.part<Graphs>().capturing(Lock(), *handle)) {
    return graph;
  }
  session.note(
      "Collectives were captured into a graph whose replays cannot be followed, so they are missing.");
  return std::make_shared<Graph>(/*canBeReplayed=*/false);
}

COMMTRACE_RARE int addToGraph(const Lock& lock, Graph& graph, const format::Collective& record,
                              const Message& message, Id group, const Redistribution* redistribution) {
  std::optional<Graph::Channel> channel;
  if (!message.isP2P()) {
    channel = Graph::Channel{group, std::nullopt, 0};
  } else if (message.peer >= 0) {
    channel = Graph::Channel{group, SeqCounters::keyOf(message.op == Op::Send, message.peer), 0};
  }
  return graph.add(lock, record,
                   {message.in.bytes, message.out.bytes, message.in.splits, message.out.splits, channel,
                    redistribution ? redistribution->positionIn(graph) : -1});
}

}  // namespace

Call::Call(Session& session, const CallStack& stack, const Message& message,
           std::shared_ptr<const Group> group, c10d::ProcessGroup* processGroup,
           std::optional<int64_t> ownSeq)
    : group_(std::move(group)),
      op_(message.op),
      peer_(message.peer),
      numel_(message.in.numel + message.out.numel),
      isAsync_(message.isAsync),
      timedInPart_(message.timedInPart) {
  const auto refinement = refine(session, stack);
  Redistribution* redistribution = Redistribution::running();
  const bool isCompiled = redistribution == nullptr && refinement && refinement->layout;
  const Mesh* mesh = redistribution ? redistribution->layout().mesh.get()
                     : isCompiled   ? refinement->layout->mesh.get()
                     : refinement   ? refinement->mesh.get()
                                    : nullptr;
  site_ = session.part<Sites>().find(session, message, *group_, processGroup,
                                     mesh ? std::optional(mesh->dimensionOf(group_->nameId)) : std::nullopt);
  if (group_->tracesMet != session.tracesOpened) {
    startGroup(session, *group_, processGroup, message);
  }

  if (site_.runsOnDevice) {
    graph_ = graphCapturing(session, *message.device);
  }

  format::Collective record{};
  record.inNumel = message.in.numel;
  record.outNumel = message.out.numel;
  record.site = site_.id;
  record.peer = group_->globalRankOf(message.peer);
  record.tag = static_cast<int32_t>(message.tag);
  record.thread = nativeThreadId();
  record.flags = format::kWaiting;
  {
    const Lock lock;
    Cause cause = findCause(lock, session, stack, refinement.get());
    if (cause.cause == 0 && !explainReducerCall(lock, session, stack.node(), message.dtype, cause))
        [[unlikely]] {
      cause.cause = session.definitions.string(lock, "user");
    }
    if (isCompiled) [[unlikely]] {
      compiled_ = Redistribution::compiled(lock, session, cause, *refinement);
      redistribution = compiled_.get();
    }
    if (redistribution != nullptr) {
      record.flags |= std::min(redistribution->layout().id, format::kAnyLayout) << format::kLayoutShift;
    }
    cause_ = cause.cause;
    record.context = cause.context(lock, session);
    record.issue = issued_ = now();
    record.start = site_.runsOnDevice ? 0 : issued_;
    if (graph_) [[unlikely]] {
      session.definitions.makePermanent(lock, format::Definition::Site, site_.id);
      positionInGraph_ = addToGraph(lock, *graph_, record, message, group_->id, redistribution);
    } else {
      publish(lock, session, record, message, ownSeq, redistribution, cause.afterOptimizer);
    }
  }
  if (redistribution != nullptr) {
    redistribution->communicated = true;
  }
  if (session.observed && stack.runsPython()) [[unlikely]] {
    tellObservers(session, message);
  }
}

void Call::publish(const Lock& lock, Session& session, const format::Collective& record,
                   const Message& message, std::optional<int64_t> ownSeq,
                   const Redistribution* redistribution, bool afterOptimizer) {
  for (const auto& recording : session.recordings) {
    format::Collective own = record;
    int64_t* counter = ownSeq ? nullptr : counterIn(*recording);
    own.seq = seqs_.emplace_back(counter ? (*counter)++ : ownSeq.value_or(-1));
    own.redistribution = redistribution ? redistribution->idIn(*recording) : -1;
    recording->stamp(lock, own, afterOptimizer);
    // Lists go first, so that a reader of a live file never sees a record without them.
    if (message.in.splits || message.out.splits || hasOddBytes(message)) [[unlikely]] {
      attachLists(recording->journal, recording->journal.nextId<format::Collective>(), message);
    }
    rows_.push_back({recording, recording->journal.append(own)});
  }
}

void Call::tellObservers(Session& session, const Message& message) const {
  const auto dtype = message.dtype ? std::optional(dtypeName(*message.dtype)) : std::nullopt;
  for (const auto& [recording, slot] : rows_) {
    if (recording->observed) {
      session.describer.tell("collective_issued", recording, slot.id + recording->replayedCollectives,
                             nameOf(message.op), message.operatorName, group_->name, dtype, message.in.numel,
                             message.out.numel, message.in.bytes, message.out.bytes, message.in.splits,
                             message.out.splits);
    }
  }
}

int64_t* Call::counterIn(Recording& recording) const {
  SeqCounters* counters = valueOf(recording.counters, group_->id);
  if (counters && op_ != Op::Send && op_ != Op::Recv) [[likely]] {
    return &counters->collectives;
  }
  return rareCounterIn(recording);
}

int64_t* Call::rareCounterIn(Recording& recording) const {
  SeqCounters& counters = recording.counters[group_->id];
  if (op_ != Op::Send && op_ != Op::Recv) {
    return &counters.collectives;
  }
  return peer_ < 0 ? nullptr : &counters.messages[SeqCounters::keyOf(op_ == Op::Send, peer_)];
}

void Call::leaveBackend(const Lock& lock, bool failed) {
  returned_ = now();
  update(lock, [&](format::Collective& record) {
    record.blocked += returned_ - issued_;
    record.flags &= ~format::kWaiting;
  });
  if (compiled_) [[unlikely]] {
    compiled_->end(lock, failed);
  }
}

void Call::returned(bool over) {
  const Lock lock;
  leaveBackend(lock, false);
  if (over) {
    markDone(lock, returned_, timedInPart_ ? 0 : uint32_t{format::kDoneExact});
  }
}

void Call::threw(std::string_view error, bool tookPart) {
  {
    const Lock lock;
    leaveBackend(lock, true);
    for (size_t index = 0; index < rows_.size() && !tookPart; ++index) {
      // If another thread has taken the next number meanwhile, the group's order is undefined anyway.
      if (int64_t* counter = counterIn(*rows_[index].recording); counter && *counter == seqs_[index] + 1) {
        --*counter;
      }
      rows_[index].slot.update([](format::Collective& record) { record.seq = -1; });
    }
  }
  failed(error);
}

void Call::waitBegan(int64_t time) {
  update(Lock(), [&](format::Collective& record) {
    record.wait = record.wait != 0 ? record.wait : time;
    record.flags |= format::kWaiting;
  });
}

void Call::waitEnded(int64_t began, int64_t time) {
  update(Lock(), [&](format::Collective& record) {
    record.blocked += time - began;
    record.flags &= ~format::kWaiting;
  });
}

void Call::passed(int64_t time) {
  update(Lock(), [&](format::Collective& record) { record.wait = record.wait != 0 ? record.wait : time; });
}

void Call::abandoned(const Lock&, const Recording* only) {
  // On a device, a blocking call needs no wait, even if the backend gives it a Work.
  if (site_.runsOnDevice && !isAsync_) {
    return;
  }
  for (const auto& [recording, slot] : rows_) {
    if (only == nullptr || recording.get() == only) {
      slot.update([](format::Collective& record) { record.flags |= format::kAbandoned; });
    }
  }
}

void Call::sourceFound(int member) {
  const Lock lock;
  if (peer_ >= 0 || member < 0) {
    return;
  }
  peer_ = member;
  for (const auto& [recording, slot] : rows_) {
    const int64_t seq = (*counterIn(*recording))++;
    slot.update([&](format::Collective& record) {
      record.peer = group_->globalRankOf(member);
      record.seq = seq;
    });
  }
}

void Call::markDone(const Lock& lock, int64_t time, uint32_t flags) {
  update(lock, [&](format::Collective& record) {
    if (record.status != Status::Done) [[likely]] {
      record.done = time;
      record.flags = (record.flags & ~format::kDoneExact) | flags;
      format::publish(record.status, Status::Done);
    }
  });
}

void Call::done(int64_t time, bool exact) {
  ended_ = time;
  markDone(Lock(), time, exact ? uint32_t{format::kDoneExact} : 0);
}

void Call::failed(std::string_view error) {
  ended_ = now();
  const Lock lock;
  for (const auto& row : rows_) {
    failPending(row, Attachment::Error, error);
  }
}

void Call::startedOnDevice(int64_t time, uint16_t stream) {
  update(Lock(), [&](format::Collective& record) {
    record.start = std::max(time, issued_);
    record.stream = stream;
  });
}

void Call::doneOnDevice(int64_t time, bool spanExact, bool endExact) {
  const uint32_t flags =
      (endExact ? uint32_t{format::kDoneExact} : 0) | (spanExact ? uint32_t{format::kDeviceTimed} : 0);
  markDone(Lock(), std::max(time, issued_), flags);
}

}  // namespace commtrace
