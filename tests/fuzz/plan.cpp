// A plan that is accepted can be saved and read again, and is verified without a crash.
#include "graph/formats.hpp"
#include "target.hpp"

void remate::try_input(std::string_view text) {
  static const Graph graph = load_graph(REMATE_RELEASED_FILES "/graph-v1.json");
  const Plan stored = parse_plan(text);
  [&]() noexcept {  // NOLINT(bugprone-exception-escape): an error is now a fault
    require(parse_plan(to_json(stored)) == stored);
  }();
  const Plan checked = verify(graph, stored);
  require(stored.budget_bytes == 0 || checked.peak_bytes <= stored.budget_bytes);
}
