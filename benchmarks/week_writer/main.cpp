// Drives the tracer's own journal writer with a steady job, as fast as it goes. See week.py.
// Arguments: the file, its size limit, steps, calls in a step, nanoseconds for a call, the first slow step.
#include <fcntl.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "base/clock.h"
#include "journal/journal.h"

using namespace commtrace;
using format::Definition;

namespace {

constexpr int kLines = 200;
constexpr int64_t kHeartbeat = 500'000'000;

// Line n of train.py has context n, and reduces 1,000 n elements of site 1.
void defineJob(Journal& journal) {
  int64_t strings = 0;
  const auto text = [&](const std::string& value) {
    journal.define(Definition::String, ++strings, value);
    return strings;
  };
  const auto row = [&](Definition kind, int64_t id, const std::vector<int64_t>& numbers) {
    journal.define(kind, id, bytesOf(numbers));
  };
  row(Definition::Group, 1, {text("0"), 0, text("gloo"), 1, 0});
  row(Definition::GroupStart, 1, {0});
  row(Definition::Site, 1,
      {text("c10d::allreduce_"), text("all_reduce"), 1, 0, text("float32"), 4, text("sum"), 0, text("cpu")});
  const int64_t forward = text("forward"), user = text("user");
  for (int line = 1; line <= kLines; ++line) {
    row(Definition::Stack, line, {0, 0, text("train.py:" + std::to_string(line))});
    row(Definition::Context, line, {0, line, forward, 0, user, 0, -1, -1, -1});
  }
}

// It blocks for a quarter of its `period`.
void call(Journal& journal, uint32_t step, int64_t period) {
  format::Collective record{};
  record.seq = journal.nextId<format::Collective>();
  record.site = record.thread = 1;
  record.context = record.seq % kLines + 1;
  record.inNumel = record.outNumel = 1000 * record.context;
  record.redistribution = record.peer = -1;
  record.step = step;
  record.issue = record.start = simulatedTime += period - period / 4;
  journal.append(record).update([&](format::Collective& written) {
    written.done = simulatedTime += written.blocked = period / 4;
    written.flags = format::kDoneExact;
    written.status = format::Status::Done;
  });
}

}  // namespace

int main(int, char** arguments) {
  const auto number = [&](int index) { return std::atoll(arguments[index]); };
  const int64_t steps = number(3), calls = number(4), period = number(5), firstSlow = number(6);
  Journal journal(open(arguments[1], O_RDWR | O_CREAT | O_EXCL, 0666),
                  {arguments[1], "{}", static_cast<uint64_t>(number(2)), kHeartbeat});
  journal.updateHeader([](format::Header& header) { header.rank = 0, header.worldSize = 1; });
  defineJob(journal);
  int64_t lastBeat = now();
  for (uint32_t step = 0; step < steps; ++step) {
    const int64_t start = now();
    simulatedTime += step >= firstSlow ? calls * period / 10 : 0;
    const format::Span data{start, now(), 0, 0, step, 1, -1, -1, format::SpanKind::Data, 0};
    journal.summarise(data);
    journal.append(data);
    for (int64_t index = 0; index < calls; ++index) {
      call(journal, step, period);
      if (now() - lastBeat >= kHeartbeat) {
        lastBeat = now();
        journal.preserve();
      }
    }
    const format::Step ended{start, now(), step, 0};
    journal.summarise(ended);
    journal.append(ended);
  }
  journal.end(format::State::Closed, "");
  // Its own peak: that of a child's usage would include the Python that it was forked from.
  return std::system("grep VmHWM /proc/$PPID/status");
}
