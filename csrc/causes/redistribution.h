// The row of a redistribution, which its collectives point to.
#pragma once

#include <ATen/record_function.h>

#include <optional>

#include "causes/cause.h"
#include "graphs/graph.h"
#include "session/recording.h"

namespace commtrace {

class Redistribution {
 public:
  // `record` brings what is known of the input. In a capture it goes to the graph, and there are no rows.
  Redistribution(const Lock& lock, Session& session, const Cause& cause, std::shared_ptr<Layout> layout,
                 std::optional<c10::IntArrayRef> shape, format::Redistribution record);

  // The one that this thread is running, or null.
  static Redistribution*& running();

  // The row for a collective of compiled code, in which a redistribution is nothing but its collectives.
  COMMTRACE_APART static std::shared_ptr<Redistribution> compiled(const Lock& lock, Session& session,
                                                                  const Cause& cause,
                                                                  const Refinement& refinement);

  void end(const Lock&, bool failed, int64_t outputId = -1, uint32_t inputDigest = 0) const;

  // -1 if that trace began after it.
  int64_t idIn(const Recording& recording) const;
  int positionIn(const Graph& graph) const { return graph_.get() == &graph ? positionInGraph_ : -1; }
  const Layout& layout() const { return *layout_; }
  const Rows<format::Redistribution>& rows() const { return rows_; }

  bool communicated = false;

 private:
  std::shared_ptr<Layout> layout_;
  Rows<format::Redistribution> rows_;
  std::shared_ptr<Graph> graph_;
  int positionInGraph_ = -1;
};

// Names a redistribution in torch.profiler's trace, while one is active.
class RedistributionSpan {
 public:
  RedistributionSpan() = default;
  explicit RedistributionSpan(const Layout& layout);

 private:
  COMMTRACE_RARE void open(at::StepCallbacks&& callbacks, const Layout& layout);

  std::unique_ptr<at::RecordFunction> function_;
};

}  // namespace commtrace
