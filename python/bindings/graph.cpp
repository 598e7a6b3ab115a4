// remate.Graph.
#include <fmt/format.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.hpp"
#include "graph/file_io.hpp"
#include "graph/formats.hpp"
#include "graph/structure.hpp"
#include "graph/text.hpp"
#include "report/dot.hpp"
#include "schedule/simulate.hpp"

namespace remate::python {

using namespace nb::literals;

void bind_graph(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<Graph>(module, "Graph", "A training step as ops over tensors.")
      .def_static("load", &load_graph, "path"_a, without_gil, "Read a graph file, gzipped or not.")
      .def("save", &save_graph, "path"_a, without_gil,
           "Write a graph file. A name that ends in .gz is gzipped.")
      .def(
          "save_dot",
          [](const Graph& graph, const std::filesystem::path& path) {
            write_text(path, to_dot(graph));
          },
          "path"_a, without_gil, "Write the graph for Graphviz.")
      .def_ro("name", &Graph::name)
      .def_prop_ro("op_count", [](const Graph& graph) { return graph.ops.size(); })
      .def_prop_ro("resident_bytes", &resident_bytes,
                   "Held throughout: weights, optimizer state and the batch.")
      .def_prop_ro(
          "plain_peak_bytes",
          [](const Graph& graph) { return simulate(graph, plain_steps(graph)).peak_bytes; },
          "The peak when each op runs once, in order.")
      .def("__getstate__", [](const Graph& graph) { return to_json(graph); })
      .def("__setstate__",
           [](Graph& graph, std::string_view text) { new (&graph) Graph(parse_graph(text)); })
      .def("__repr__", [](const Graph& graph) {
        return fmt::format("<remate.Graph {}: {} ops, {} tensors>", quote(graph.name),
                           graph.ops.size(), graph.tensors.size());
      });
}

}  // namespace remate::python
