// A graph that is accepted can be saved, read again and run.
#include "graph/formats.hpp"
#include "graph/structure.hpp"
#include "schedule/problem.hpp"
#include "schedule/simulate.hpp"
#include "target.hpp"

void remate::try_input(std::string_view text) {
  const Graph graph = parse_graph(text);
  [&]() noexcept {  // NOLINT(bugprone-exception-escape): an error is now a fault
    require(parse_graph(to_json(graph)) == graph);
    const Steps steps = plain_steps(graph);
    require(simulate(graph, steps).memory == memory_by_step(make_problem(graph), steps));
  }();
}
