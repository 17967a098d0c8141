// What the ledger needs to know of a journal's definitions.
#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "journal/format.h"

namespace commtrace {

class Catalogue {
 public:
  using Id = format::Id;

  struct Site {
    Id op = 0;
    uint16_t elementSize = 0;
    bool isAsync = false;
  };
  struct Context {
    bool isFsdp = false;
    bool isInModel = false;  // in a forward or backward pass, or in an optimizer
  };
  struct Graph {
    struct Call {
      Id site, context, layout;
      int32_t peer;
      int64_t inBytes, outBytes;
    };
    struct Redistribution {
      Id layout, context;
    };
    std::vector<Call> calls;
    std::vector<Redistribution> redistributions;
  };

  void define(format::Definition kind, int64_t key, std::string_view value);

  Site site(Id id) const { return id < sites_.size() ? sites_[id] : Site(); }
  Context context(Id id) const { return id < contexts_.size() ? contexts_[id] : Context(); }
  const Graph& graph(Id id) { return graphs_[id]; }

 private:
  std::vector<Site> sites_;
  std::vector<Context> contexts_;
  std::unordered_map<Id, Graph> graphs_;
  // The ids of these two strings.
  int64_t fsdp_ = -1, other_ = -1;
};

std::vector<int64_t> numbersIn(std::string_view bytes);

}  // namespace commtrace
