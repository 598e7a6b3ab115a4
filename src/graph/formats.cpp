#include "graph/formats.hpp"

#include "graph/file_io.hpp"
#include "graph/json_input.hpp"

namespace remate {
namespace {

using Json = nlohmann::ordered_json;

std::string dump(const Json& document) {
  return document.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

template <typename Parse>
auto load(const std::filesystem::path& path, Parse parse) {
  const std::string text = read_text(path);
  return naming_file(path, [&] { return parse(text); });
}

Phase read_phase(const JsonField& field) {
  for (const Phase phase : {Phase::unspecified, Phase::forward, Phase::backward, Phase::update}) {
    if (field.text() == to_string(phase)) return phase;
  }
  field.fail("'forward', 'backward' or 'update'");
}

CostUnit read_cost_unit(const JsonField& field) {
  for (const CostUnit unit : {CostUnit::seconds, CostUnit::relative}) {
    if (field.text() == to_string(unit)) return unit;
  }
  field.fail("'seconds' or 'relative'");
}

Bytes read_size(const JsonField& field) {
  if (field.integer() < 0) field.fail("a size that is not negative");
  return field.integer();
}

template <typename Read>
auto read_list(const JsonField& list, Read read) {
  std::vector<decltype(read(list))> items;
  items.reserve(list.item_count());
  for (std::size_t at = 0; at < list.item_count(); ++at) items.push_back(read(list.item(at)));
  return items;
}

// Without it the keys of offloading are unknown ones, which an older file may have used as it
// liked.
bool requires_offload(const JsonField& root) {
  const auto features = root.find("requires");
  return features && features->item_count() > 0;
}

Tensor read_tensor(const JsonField& entry, bool may_move) {
  const auto movable = may_move ? entry.find("movable") : std::nullopt;
  return {entry.at("name").text(), entry.at("bytes").integer(), movable && movable->boolean()};
}

Bandwidth read_bandwidth(const JsonField& entry) {
  Bandwidth rates{.load = entry.at("load").number(), .store = entry.at("store").number()};
  const auto release = entry.find("release");
  rates.release = release ? release->number() : rates.store;
  if (const auto field = entry.find("latency")) rates.latency = field->number();
  if (const auto field = entry.find("copy_cost")) rates.copy_cost = field->number();
  return rates;
}

Move read_move(const JsonField& entry) {
  const JsonField field = entry.at("kind");
  for (const Move::Kind kind : {Move::Kind::store, Move::Kind::free, Move::Kind::load}) {
    if (field.text() != to_string(kind)) continue;
    return {kind, entry.at("tensor").index(), entry.at("step").index()};
  }
  field.fail("'store', 'free' or 'load'");
}

Reuse read_reuse(const JsonField& pair) {
  if (pair.item_count() != 2) pair.fail("an [output, input] pair");
  return {.output = pair.item(0).index(), .input = pair.item(1).index()};
}

Op read_op(const JsonField& entry) {
  Op op;
  op.name = entry.at("name").text();
  op.cost = entry.at("cost").number();
  op.inputs = entry.at("inputs").indices();
  op.outputs = entry.at("outputs").indices();
  if (const auto field = entry.find("kind")) op.kind = field->text();
  if (const auto field = entry.find("layer")) op.layer = field->text();
  if (const auto field = entry.find("phase")) op.phase = read_phase(*field);
  if (const auto field = entry.find("workspace")) op.workspace = field->integer();
  if (const auto field = entry.find("recomputable")) op.recomputable = field->boolean();
  if (const auto field = entry.find("after")) op.after = field->indices();
  if (const auto field = entry.find("overwrites")) op.overwrites = field->indices();
  if (const auto field = entry.find("barrier")) op.barrier = field->boolean();
  if (const auto field = entry.find("reuses")) op.reuses = read_list(*field, read_reuse);
  return op;
}

Json write_op(const Op& op) {
  Json entry{{"name", op.name}, {"cost", op.cost}, {"inputs", op.inputs}, {"outputs", op.outputs}};
  if (!op.kind.empty()) entry["kind"] = op.kind;
  if (!op.layer.empty()) entry["layer"] = op.layer;
  if (op.phase != Phase::unspecified) entry["phase"] = to_string(op.phase);
  if (op.workspace != 0) entry["workspace"] = op.workspace;
  if (!op.recomputable) entry["recomputable"] = false;
  if (!op.after.empty()) entry["after"] = op.after;
  if (!op.overwrites.empty()) entry["overwrites"] = op.overwrites;
  if (op.barrier) entry["barrier"] = true;
  for (const auto [output, input] : op.reuses) entry["reuses"].push_back({output, input});
  return entry;
}

}  // namespace

std::string_view to_string(Phase phase) {
  switch (phase) {
    case Phase::forward:
      return "forward";
    case Phase::backward:
      return "backward";
    case Phase::update:
      return "update";
    case Phase::unspecified:
      break;
  }
  return "";
}

std::string_view to_string(Move::Kind kind) {
  return kind == Move::Kind::store ? "store" : kind == Move::Kind::free ? "free" : "load";
}

std::string_view to_string(CostUnit unit) {
  return unit == CostUnit::seconds ? "seconds" : "relative";
}

Graph parse_graph(std::string_view text) {
  const nlohmann::json document = parse_document(text, "remate-graph");
  const JsonField root(document);
  Graph graph;
  if (const auto field = root.find("name")) graph.name = field->text();
  const auto unit = root.find("cost_unit");
  graph.cost_unit = unit ? read_cost_unit(*unit) : CostUnit::relative;
  if (requires_offload(root)) graph.bandwidth = read_bandwidth(root.at("bandwidth"));
  graph.tensors = read_list(root.at("tensors"), [&](const JsonField& entry) {
    return read_tensor(entry, graph.bandwidth.has_value());
  });
  graph.ops = read_list(root.at("ops"), read_op);
  graph.outputs = root.at("outputs").indices();
  validate(graph);
  return graph;
}

std::string to_json(const Graph& graph) {
  Json document{{"format", "remate-graph"}, {"version", 1},
                {"name", graph.name},       {"cost_unit", to_string(graph.cost_unit)},
                {"tensors", Json::array()}, {"ops", Json::array()},
                {"outputs", graph.outputs}};
  for (const Tensor& tensor : graph.tensors) {
    document["tensors"].push_back({{"name", tensor.name}, {"bytes", tensor.bytes}});
    if (graph.bandwidth && tensor.movable) document["tensors"].back()["movable"] = true;
  }
  if (const std::optional<Bandwidth>& rates = graph.bandwidth) {
    document["requires"] = Json::array({offload_feature});
    document["bandwidth"] = {{"load", rates->load},
                             {"store", rates->store},
                             {"release", rates->release},
                             {"latency", rates->latency},
                             {"copy_cost", rates->copy_cost}};
  }
  for (const Op& op : graph.ops) document["ops"].push_back(write_op(op));
  return dump(document);
}

Plan parse_plan(std::string_view text) {
  const nlohmann::json document = parse_document(text, "remate-plan");
  const JsonField root(document);
  Plan plan;
  plan.steps = root.at("steps").indices();
  if (const auto field = root.find("budget_bytes")) plan.budget_bytes = read_size(*field);
  if (const auto field = root.find("peak_bytes")) plan.peak_bytes = read_size(*field);
  if (const auto field = root.find("cost")) plan.cost = field->number();
  if (const auto field = root.find("overhead")) plan.overhead = field->number();
  if (const auto field = root.find("overhead_bound")) plan.overhead_bound = field->number();
  if (const auto field = root.find("solver")) plan.solver = field->text();
  if (const auto field = root.find("graph_fingerprint")) plan.graph_fingerprint = field->text();
  if (const auto field = root.find("resident_bytes")) plan.resident_bytes = read_size(*field);
  if (const auto field = root.find("plain_peak_bytes")) plan.plain_peak_bytes = read_size(*field);
  if (const auto field = root.find("gap")) plan.gap = field->number();
  if (!requires_offload(root)) return plan;
  plan.offloading.moves = read_list(root.at("moves"), read_move);
  if (const auto field = root.find("away")) plan.offloading.away = field->indices();
  if (plan.offloading.empty()) return plan;
  if (const auto field = root.find("stored_bytes")) plan.stored_bytes = read_size(*field);
  if (const auto field = root.find("loaded_bytes")) plan.loaded_bytes = read_size(*field);
  return plan;
}

std::string to_json(const Plan& plan) {
  Json document{{"format", "remate-plan"},
                {"version", 1},
                {"budget_bytes", plan.budget_bytes},
                {"peak_bytes", plan.peak_bytes},
                {"cost", plan.cost},
                {"overhead", plan.overhead},
                {"overhead_bound", plan.overhead_bound},
                {"solver", plan.solver},
                {"graph_fingerprint", plan.graph_fingerprint},
                {"resident_bytes", plan.resident_bytes},
                {"plain_peak_bytes", plan.plain_peak_bytes}};
  if (plan.gap) document["gap"] = *plan.gap;
  document["steps"] = plan.steps;
  if (plan.offloading.empty()) return dump(document);
  document["requires"] = Json::array({offload_feature});
  document["stored_bytes"] = plan.stored_bytes;
  document["loaded_bytes"] = plan.loaded_bytes;
  document["away"] = plan.offloading.away;
  document["moves"] = Json::array();
  for (const auto& [kind, tensor, step] : plan.offloading.moves) {
    document["moves"].push_back({{"kind", to_string(kind)}, {"tensor", tensor}, {"step", step}});
  }
  return dump(document);
}

Graph load_graph(const std::filesystem::path& path) {
  return load(path, parse_graph);
}

void save_graph(const Graph& graph, const std::filesystem::path& path) {
  validate(graph);
  write_text(path, to_json(graph));
}

Plan load_plan(const std::filesystem::path& path) {
  return load(path, parse_plan);
}

void save_plan(const Plan& plan, const std::filesystem::path& path) {
  write_text(path, to_json(plan));
}

}  // namespace remate
