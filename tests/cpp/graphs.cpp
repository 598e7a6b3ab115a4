#include "graphs.hpp"

#include "search/random.hpp"

namespace remate {
namespace {

constexpr Bytes activation_bytes = 1000;

TensorId add_tensor(Graph& graph, Bytes bytes) {
  graph.tensors.push_back({"t" + std::to_string(graph.tensors.size()), bytes});
  return static_cast<TensorId>(graph.tensors.size()) - 1;
}

void add_op(Graph& graph, Op op) {
  op.name = "op" + std::to_string(graph.ops.size());
  graph.ops.push_back(std::move(op));
}

TensorId add_unit_op(Graph& graph, std::vector<TensorId> inputs) {
  const TensorId output = add_tensor(graph, activation_bytes);
  add_op(graph, {.cost = 1, .inputs = std::move(inputs), .outputs = {output}});
  return output;
}

}  // namespace

Graph make_graph(const std::vector<Bytes>& sizes, std::vector<Op> ops,
                 std::vector<TensorId> outputs) {
  Graph graph{.outputs = std::move(outputs)};
  for (const Bytes bytes : sizes) add_tensor(graph, bytes);
  for (Op& op : ops) add_op(graph, std::move(op));
  return graph;
}

Graph chain_graph(int layers) {
  Graph graph = make_graph({activation_bytes}, {});
  for (TensorId input = 0; input < layers; ++input) add_unit_op(graph, {input});
  TensorId gradient = layers;
  for (TensorId input = layers - 1; input >= 0; --input) {
    gradient = add_unit_op(graph, {input, gradient});
  }
  graph.outputs = {gradient};
  return graph;
}

Graph updated_chain_graph(int layers) {
  Graph graph = make_graph(std::vector(2 * layers + 1, activation_bytes), {});
  const auto moment = [&](TensorId weight) { return layers + weight; };
  std::vector<TensorId> activations{2 * layers};
  for (TensorId weight = 0; weight < layers; ++weight) {
    activations.push_back(add_unit_op(graph, {activations.back(), weight}));
  }
  TensorId gradient = activations.back();
  std::vector<TensorId> weight_gradients(layers);
  for (TensorId weight = layers - 1; weight >= 0; --weight) {
    // Twice the size, so that the peak comes at the end of the backward pass.
    weight_gradients[weight] = add_unit_op(graph, {activations[weight], gradient});
    graph.tensors.back().bytes *= 2;
    if (weight > 0) gradient = add_unit_op(graph, {weight, gradient});
  }
  for (TensorId weight = 0; weight < layers; ++weight) {
    const TensorId decayed = add_unit_op(graph, {moment(weight)});
    const TensorId mixed = add_unit_op(graph, {decayed, weight_gradients[weight]});
    add_op(graph, {.cost = 1, .inputs = {mixed}, .overwrites = {moment(weight)}});
    const TensorId change = add_unit_op(graph, {moment(weight)});
    add_op(graph, {.cost = 1, .inputs = {weight, change}, .overwrites = {weight}});
  }
  return graph;
}

Graph random_graph(int op_count, std::uint64_t seed) {
  constexpr int resident_count = 2;
  Random random(seed);
  Graph graph = make_graph({7, 3}, {});
  for (OpId id = 0; id < op_count; ++id) {
    Op op{.cost = static_cast<double>(random.below(6))};
    const auto known = static_cast<TensorId>(graph.tensors.size());
    if (random.chance(0.8)) op.inputs.push_back(known - 1);
    for (int more = random.below(3); more > 0; --more) op.inputs.push_back(random.below(known));
    for (int count = random.pick(std::vector{0, 1, 1, 1, 1, 1, 1, 2}); count > 0; --count) {
      op.outputs.push_back(add_tensor(graph, Bytes{10} * random.below(10)));
      if (random.chance(0.1)) graph.outputs.push_back(op.outputs.back());
    }
    if (!op.inputs.empty() && !op.outputs.empty() && random.chance(0.3)) {
      op.reuses = {{op.outputs[0], random.pick(op.inputs)}};
    }
    if (random.chance(0.2)) op.workspace = Bytes{10} * random.below(12);
    if (id > 0 && random.chance(0.15)) op.after = {random.below(id)};
    if (random.chance(0.08)) op.overwrites = {random.below(resident_count)};
    op.recomputable = !random.chance(0.08);
    op.barrier = random.chance(0.05);
    add_op(graph, std::move(op));
  }
  return graph;
}

}  // namespace remate
