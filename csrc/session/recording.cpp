#include "session/recording.h"

namespace commtrace {

void Recording::optimizerStarted(const Lock&, PyObject* optimizer) {
  justCounted_ = false;
  // The first optimizer counts until it is gone, or until a new stage of training begins: it has stepped
  // alone, and now another does. One that takes turns with it, as in a GAN, never takes over.
  const bool newStage = countedStepsAlone_ && optimizer == lastOptimizer_;
  if (countedOptimizer_ == nullptr || !isAlive(countedOptimizer_) || newStage) {
    Py_XSETREF(countedOptimizer_, Py_NewRef(optimizer));
  }
  Py_XSETREF(lastStarted_, Py_NewRef(optimizer));
}

void Recording::optimizerFinished(const Lock&, const PyObject* optimizer) {
  // Python gives out one plain weak reference an object, so equal references mean the same optimizer.
  if (optimizer == countedOptimizer_) {
    countedStepsAlone_ = optimizer == lastOptimizer_;
  }
  lastOptimizer_ = optimizer;
  endStepOf(optimizer);
}

void Recording::optimizerContinued(const Lock&, const PyObject* optimizer) {
  if (!explicitSteps_ && optimizer == countedOptimizer_ && step_ > 0) {
    --step_;
    stepStart_ = lastStepStart_;
  }
  endStepOf(optimizer);
}

void Recording::releasePython() {
  Py_CLEAR(countedOptimizer_);
  Py_CLEAR(lastStarted_);
}

void Recording::explicitStep(const Lock&) {
  if (!explicitSteps_) {
    explicitSteps_ = true;
    justCounted_ = false;
    step_ = 0;
    stepStart_ = start_;
    journal.updateHeader([](format::Header& header) { header.flags |= format::kExplicitStep; });
  }
  endStep();
}

void Recording::addSpan(const Lock& lock, format::Span span) {
  // While no call is made and no step ends, a span must be ever longer to be kept: after each 64, twice as
  // long. A loop of a million module calls then leaves a few hundred.
  constexpr uint32_t kSpansBetweenDoublings = 64;
  constexpr int64_t kShortest = 4000;
  if (std::exchange(progressAtLastSpan_, journal.file()->progress) != journal.file()->progress) {
    spansSinceProgress_ = 0;
  }
  const uint32_t doublings = spansSinceProgress_ / kSpansBetweenDoublings;
  if (span.start < start_) {
    return;
  }
  stamp(lock, span, false);
  journal.summarise(span);
  if (doublings == 0 || span.end - span.start >= kShortest << doublings) {
    ++spansSinceProgress_;
    journal.append(span);
  }
}

void Recording::addEvent(const Lock& lock, uint32_t thread, const std::string& subject,
                         std::string_view fields) {
  format::EventHead head{0, thread, 0};
  stamp(lock, head, false);
  journal.attachEvent(subject, now(),
                      std::string(reinterpret_cast<const char*>(&head), sizeof(head)).append(fields));
}

SeqCounters& Recording::startGroup(Id group, int64_t backendSequence) {
  const auto [entry, isNew] = counters.emplace(group, SeqCounters());
  if (isNew) {
    journal.define(format::Definition::GroupStart, group, bytesOf(std::array{backendSequence}));
  }
  return entry->second;
}

void Recording::note(const Lock&, std::string_view text) {
  if (!notes_.contains(text)) {
    journal.define(format::Definition::Note, 0, *notes_.emplace(text).first);
  }
}

void Recording::endStepOf(const PyObject* optimizer) {
  if (!explicitSteps_ && optimizer == countedOptimizer_) {
    endStep();
    justCounted_ = true;
  }
}

void Recording::endStep() {
  const int64_t end = now();
  const format::Step step{stepStart_, end, step_++, explicitSteps_ ? uint32_t{format::kExplicitStep} : 0};
  journal.summarise(step);
  journal.append(step);
  lastStepStart_ = std::exchange(stepStart_, end);
}

}  // namespace commtrace
