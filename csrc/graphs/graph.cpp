#include "graphs/graph.h"

namespace commtrace {
namespace {

constexpr size_t kOutputField = 3;

template <class List>
void appendList(std::vector<int64_t>& row, const std::optional<List>& list) {
  row.push_back(list ? std::ssize(*list) : -1);
  if (list) {
    row.insert(row.end(), list->begin(), list->end());
  }
}

}  // namespace

int Graph::add(const Lock&, const format::Collective& record, const Message& message, Id group,
               int redistribution) {
  int64_t channel = -1, position = 0;
  if (!message.isP2P() || message.peer >= 0) {
    const auto messages = message.isP2P()
                              ? std::optional(SeqCounters::keyOf(message.op == Op::Send, message.peer))
                              : std::nullopt;
    const auto matches = [&](const Channel& known) {
      return known.group == group && known.messages == messages;
    };
    channel = std::ranges::find_if(channels_, matches) - channels_.begin();
    if (channel == std::ssize(channels_)) {
      channels_.push_back({group, messages, 0});
    }
    position = channels_[channel].calls++;
  }
  callRows_.insert(callRows_.end(),
                   {record.site, record.context, record.inNumel, record.outNumel, message.in.bytes,
                    message.out.bytes, record.peer, record.tag, channel, position, redistribution});
  appendList(callRows_, message.in.splits);
  appendList(callRows_, message.out.splits);
  return callCount_++;
}

int Graph::add(const Lock&, const format::Redistribution& record, std::optional<c10::IntArrayRef> shape) {
  redistributions_.push_back(
      {record.layout, record.context, numberOf(record.inputId), -1, record.inputVersion});
  appendList(redistributions_.back(), shape);
  return static_cast<int>(redistributions_.size()) - 1;
}

void Graph::setOutput(const Lock&, int redistribution, int64_t tensorId) {
  if (id_ == 0) {
    redistributions_[redistribution][kOutputField] = numberOf(tensorId);
  }
}

int64_t Graph::numberOf(int64_t tensorId) {
  return tensorId < 0 ? -1 : tensors_.emplace(tensorId, tensors_.size()).first->second;
}

void Graph::finish(const Lock& lock, Definitions& definitions) {
  if (callCount_ == 0 && redistributions_.empty()) {
    return;
  }
  std::vector<int64_t> value{callCount(), redistributionCount()};
  value.insert(value.end(), callRows_.begin(), callRows_.end());
  for (const auto& row : redistributions_) {
    value.insert(value.end(), row.begin(), row.end());
  }
  id_ = definitions.intern(lock, format::Definition::Graph, bytesOf(value));
}

}  // namespace commtrace
