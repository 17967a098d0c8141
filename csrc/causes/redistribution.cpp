#include "causes/redistribution.h"

#include "causes/cause_tables.h"
#include "graphs/graphs.h"
#include "param_comms.h"
#include "session/session.h"

namespace commtrace {

Redistribution::Redistribution(const Lock& lock, Session& session, const Cause& cause,
                               std::shared_ptr<Layout> layout, std::optional<c10::IntArrayRef> shape,
                               format::Redistribution record)
    : layout_(std::move(layout)), graph_(session.part<Graphs>().current(lock)) {
  using Record = format::Redistribution;
  record.outputId = -1;
  record.layout = layout_->id;
  record.context = cause.context(lock, session);
  if (graph_) [[unlikely]] {
    positionInGraph_ = graph_->add(lock, record, shape);
    return;
  }
  record.thread = nativeThreadId();
  record.dimensions = shape ? Record::kShapeAttached : Record::kShapeUnknown;
  if (shape && shape->size() <= Record::kInlineDimensions) [[likely]] {
    uint64_t allBits = 0;
    for (size_t dim = 0; dim < shape->size(); ++dim) {
      allBits |= (*shape)[dim];
      record.shape[dim] = static_cast<uint32_t>((*shape)[dim]);
    }
    record.dimensions = allBits <= UINT32_MAX ? static_cast<int16_t>(shape->size()) : record.dimensions;
  }
  record.start = now();
  for (const auto& recording : session.recordings) {
    Record stamped = record;
    recording->stamp(lock, stamped, cause.afterOptimizer);
    const auto& row = rows_.emplace_back(Row<Record>{recording, recording->journal.append(stamped)});
    if (record.dimensions == Record::kShapeAttached) [[unlikely]] {
      recording->journal.attach(format::Attachment::Shape, row.slot.id, bytesOf(*shape));
    }
  }
}

Redistribution*& Redistribution::running() {
  thread_local Redistribution* current = nullptr;
  return current;
}

std::shared_ptr<Redistribution> Redistribution::compiled(const Lock& lock, Session& session,
                                                         const Cause& cause, const Refinement& refinement) {
  // The compiler may interleave the collectives of several redistributions, so the latest few stay open.
  auto& recent = session.part<CauseTables>().compiledRedistributions;
  const auto found = std::ranges::find(recent, refinement.key, [](const auto& pair) { return pair.first; });
  if (!refinement.begins && found != recent.end()) {
    return found->second;
  }
  format::Redistribution record{};
  record.inputId = record.inputVersion = -1;
  const auto shape = refinement.shape ? std::optional<c10::IntArrayRef>(*refinement.shape) : std::nullopt;
  auto made = std::make_shared<Redistribution>(lock, session, cause, refinement.layout, shape, record);
  recent.emplace_front(refinement.key, made);
  recent.resize(std::min<size_t>(recent.size(), 64));
  return made;
}

void Redistribution::end(const Lock& lock, bool failed, int64_t outputId, uint32_t inputDigest) const {
  if (graph_) [[unlikely]] {
    graph_->setOutput(lock, positionInGraph_, outputId);
  }
  const int64_t time = now();
  for (const auto& row : rows_) {
    row.slot.update([&](format::Redistribution& record) {
      record.end = time;
      record.outputId = outputId;
      record.inputDigest = inputDigest;
      format::publish(record.status, failed ? format::Status::Failed : format::Status::Done);
    });
  }
}

int64_t Redistribution::idIn(const Recording& recording) const {
  for (const auto& row : rows_) {
    if (row.recording.get() == &recording) [[likely]] {
      return row.slot.id;
    }
  }
  return -1;
}

RedistributionSpan::RedistributionSpan(const Layout& layout) {
  if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE)) {
    open(std::move(*callbacks), layout);
  }
}

void RedistributionSpan::open(at::StepCallbacks&& callbacks, const Layout& layout) {
  function_ = std::make_unique<at::RecordFunction>(std::move(callbacks));
  function_->before(detail::safeForKineto("redistribute " + layout.src + " -> " + layout.dst));
}

}  // namespace commtrace
