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

int Graph::add(const Lock&, const format::Collective& record, const CallDetails& details) {
  int64_t channel = -1, position = 0;
  if (details.channel) {
    const auto matches = [&](const Channel& known) {
      return known.group == details.channel->group && known.messages == details.channel->messages;
    };
    channel = std::ranges::find_if(channels_, matches) - channels_.begin();
    if (channel == std::ssize(channels_)) {
      channels_.push_back(*details.channel);
    }
    position = channels_[channel].calls++;
  }
  callRows_.insert(callRows_.end(),
                   {record.site, record.context, record.inNumel, record.outNumel, details.inBytes,
                    details.outBytes, record.peer, record.tag, channel, position, details.redistribution});
  appendList(callRows_, details.inSplits);
  appendList(callRows_, details.outSplits);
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
