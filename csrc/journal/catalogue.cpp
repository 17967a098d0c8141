#include "journal/catalogue.h"

#include <algorithm>
#include <cstring>

namespace commtrace {
namespace {

template <class Item>
void putAt(std::vector<Item>& items, size_t index, const Item& item) {
  items.resize(std::max(items.size(), index + 1));
  items[index] = item;
}

Catalogue::Graph graphFrom(const std::vector<int64_t>& numbers) {
  const int64_t* row = numbers.data() + 2;
  const auto skip = [&](int fields, int lists) {
    for (row += fields; lists > 0; --lists) {
      row += 1 + std::max<int64_t>(*row, 0);
    }
  };
  const auto id = [&](int field) { return static_cast<format::Id>(row[field]); };
  Catalogue::Graph graph;
  std::vector<int64_t> causes;
  for (; std::ssize(graph.calls) < numbers[0]; skip(11, 2)) {
    graph.calls.push_back({id(0), id(1), 0, static_cast<int32_t>(row[6]), row[4], row[5]});
    causes.push_back(row[10]);
  }
  for (; std::ssize(graph.redistributions) < numbers[1]; skip(5, 1)) {
    graph.redistributions.push_back({id(0), id(1)});
  }
  for (size_t call = 0; call < causes.size(); ++call) {
    graph.calls[call].layout = causes[call] < 0 ? 0 : graph.redistributions[causes[call]].layout;
  }
  return graph;
}

}  // namespace

std::vector<int64_t> numbersIn(std::string_view bytes) {
  std::vector<int64_t> numbers(bytes.size() / sizeof(int64_t));
  bytes.copy(reinterpret_cast<char*>(numbers.data()), numbers.size() * sizeof(int64_t));
  return numbers;
}

void Catalogue::define(format::Definition kind, int64_t key, std::string_view value) {
  using format::Definition;
  if (kind == Definition::String) {
    fsdp_ = value == "fsdp" ? key : fsdp_;
    other_ = value == "other" ? key : other_;
  } else if (kind == Definition::Site) {
    const auto row = numbersIn(value);
    putAt(sites_, key, {static_cast<Id>(row[1]), static_cast<uint16_t>(row[5]), row[7] != 0});
  } else if (kind == Definition::Context) {
    const auto row = numbersIn(value);
    putAt(contexts_, key, {row[4] == fsdp_, row[2] != other_});
  } else if (kind == Definition::Graph) {
    graphs_[key] = graphFrom(numbersIn(value));
  }
}

}  // namespace commtrace
