#include "report/dot.hpp"

#include <fmt/format.h>

#include <array>
#include <set>

#include "draw/escape.hpp"
#include "graph/structure.hpp"
#include "graph/text.hpp"
#include "report/occupancy.hpp"

namespace remate {

std::string to_dot(const Graph& graph, std::span<const OpId> steps) {
  constexpr std::array phase_colours{"#eeeeee", "#cdebe4", "#fbe2c1", "#e2d9f1"};
  const auto name_of = [](const std::string& name) { return printable(shorten(name, 200)); };
  std::vector<int> runs(graph.ops.size());
  for (const OpId op : steps) ++runs[op];
  const std::vector<OpId> producer = producers(graph);

  std::string dot = fmt::format("digraph {} {{\n  node [shape=box, style=filled];\n",
                                dot_string(name_of(graph.name)));
  for (OpId id = 0; id < std::ssize(graph.ops); ++id) {
    const Op& op = graph.ops[id];
    std::string label = name_of(op.name) + "\n" + format_bytes(output_bytes(graph, op));
    if (runs[id] > 1) label += fmt::format(", runs {} times", runs[id]);
    dot += fmt::format("  op{} [label={}, fillcolor=\"{}\"{}];\n", id, dot_string(label),
                       phase_colours.at(static_cast<std::size_t>(op.phase)),
                       runs[id] > 1 ? ", color=\"#d9480f\", penwidth=3" : "");
    std::set<OpId> sources;
    for (const TensorId input : op.inputs) sources.insert(producer[input]);
    sources.erase(no_op);
    for (const OpId source : sources) dot += fmt::format("  op{} -> op{};\n", source, id);
    for (const OpId earlier : op.after) {
      if (sources.contains(earlier)) continue;
      dot += fmt::format("  op{} -> op{} [style=dashed];\n", earlier, id);
    }
  }
  return dot + "}\n";
}

}  // namespace remate
