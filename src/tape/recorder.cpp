#include "tape/recorder.hpp"

#include "runtime/heap.hpp"

namespace remate::tape {
namespace {

using Role = Invocation::Role;

template <typename Item>
bool is_among(const std::vector<Item>& items, const Item& item) {
  return std::ranges::find(items, item) != items.end();
}

void add_once(std::vector<EntryPtr>& entries, const EntryPtr& entry) {
  if (!is_among(entries, entry)) entries.push_back(entry);
}

// Hashes a layout's gaps, overlaps and stride order, which decide whether a kernel copies an input.
Key pattern_of(const Place& place) {
  Key pattern = place.shape.size();
  for (std::size_t at = 0; at < place.shape.size(); ++at) {
    std::size_t inner = 0;
    while (inner < place.shape.size() &&
           (inner == at || place.strides[inner] * place.shape[inner] != place.strides[at])) {
      ++inner;
    }
    const bool is_trivial = place.shape[at] == 1;
    pattern = mix(pattern, is_trivial              ? 0
                           : place.strides[at] < 2 ? 1 + place.strides[at]
                                                   : 3 + inner);
  }
  return pattern;
}

Key cost_key_of(const Invocation& invocation) {
  Key key = mix(invocation.operation->key, invocation.choices);
  for (const std::int64_t size : invocation.sizes) key = mix(key, size);
  for (const auto& [tensor, role] : invocation.operands) {
    key = mix(key, tensor->place.type);
    for (const std::int64_t size : tensor->place.shape) key = mix(key, size);
    for (const std::int64_t stride : tensor->place.strides) key = mix(key, stride);
  }
  return key;
}

Bytes input_bytes_of(const Invocation& invocation) {
  Bytes bytes = 0;
  for (const auto& [tensor, role] : invocation.operands) bytes += tensor->bytes;
  return bytes;
}

std::vector<StorageId> storages_of(const Invocation& invocation) {
  std::vector<StorageId> ids;
  for (const auto& [tensor, role] : invocation.operands) ids.push_back(tensor->storage);
  return ids;
}

bool is_large(Invocation& invocation) {
  const Bytes input_bytes = input_bytes_of(invocation);
  return input_bytes + invocation.guess_output_bytes(input_bytes) >= large_call_bytes;
}

bool is_erratic(const Operation& operation) {
  return operation.has_erratic_workspace && !operation.is_collective;
}

bool takes_size_from_data(const Invocation& invocation) {
  const Operation& operation = *invocation.operation;
  const std::span operands(invocation.operands);
  if (operands.empty()) return false;
  const Tensor& first = *operands.front().tensor;
  if (operation.reads_value) return !first.is_boolean && !first.is_continuous;
  // Among indices only a mask does.
  const auto is_mask = [](const Invocation::Operand& each) { return each.tensor->is_boolean; };
  return operation.has_dynamic_shape &&
         (!operation.picks || std::ranges::any_of(operands.subspan(1), is_mask));
}

void note_hazards(const Invocation& invocation, Hazards& hazards) {
  hazards.has_erratic_call |= is_erratic(*invocation.operation);
  hazards.has_sizes_from_data |= takes_size_from_data(invocation);
}

}  // namespace

struct Recorder::Inputs {
  std::vector<EntryPtr> of_operands;
  std::vector<EntryPtr> read, written, statistics;  // no entry is in two of these
};

Recorder::Recorder(std::shared_ptr<Tape> tape, PassPtr pass, std::shared_ptr<const Layer> layer)
    : owner(std::move(pass)),
      tape_(std::move(tape)),
      storages_(&tape_->storages),
      experience_(tape_->experience.get()),
      layers_{{std::move(layer)}} {}

void Recorder::enter(std::shared_ptr<const Layer> layer, Bytes input_bytes) {
  tape_->outline.add_key(layer->key);
  tape_->outline.add_size(input_bytes);
  tape_->outline.advance();
  ++tape_->activity.modules;
  layers_.push_back({std::move(layer)});
}

void Recorder::view(const Operation& operation, const Tensor& tensor) {
  const EntryPtr entry = storages_->meet(tensor, owner);
  ++tape_->activity.views;
  tape_->reads_history |=
      tensor.needs_gradient && !entry->is_weight && entry->maker.lock() != owner;
  tape_->calls.add_key(mix(operation.key, tensor.needs_gradient));
  tape_->calls.add_size(tensor.bytes);
}

void Recorder::adopt(const Tensor& tensor, bool may_change) {
  storages_->advance();
  if (!storages_->find(tensor.storage)) storages_->add(tensor, owner, 0)->is_changing = may_change;
}

Recorder::Inputs Recorder::meet_inputs(const Invocation& invocation) {
  const Operation& operation = *invocation.operation;
  Inputs inputs;
  for (const auto& [tensor, role] : invocation.operands) {
    const EntryPtr& entry = inputs.of_operands.emplace_back(storages_->meet(*tensor, owner));
    storages_->has_changed_unseen(*entry);
    if (role == Role::written) add_once(inputs.written, entry);
  }
  for (const Role role : {Role::statistic, Role::read}) {
    for (std::size_t at = 0; at < invocation.operands.size(); ++at) {
      const EntryPtr& entry = inputs.of_operands[at];
      if (invocation.operands[at].role != role || operation.is_filler ||
          is_among(inputs.written, entry) || is_among(inputs.statistics, entry)) {
        continue;
      }
      add_once(role == Role::read ? inputs.read : inputs.statistics, entry);
      // Two kinds of input are pinned. A mask that sets a result's size must come out the same,
      // which a GPU's repeat may not. A blank tensor that is read was filled by an unseen kernel.
      const bool selects =
          operation.has_dynamic_shape && invocation.operands[at].tensor->is_boolean;
      if (role == Role::read && (selects || entry->is_blank)) storages_->pin(*entry);
    }
  }
  return inputs;
}

void Recorder::follow(const Invocation& invocation, const Inputs& inputs) {
  Follower& calls = tape_->calls;
  const bool is_exact = invocation.operation->has_erratic_workspace;
  calls.add_key(is_exact ? cost_key_of(invocation)
                         : mix(invocation.operation->key, invocation.choices));
  for (const std::int64_t size : invocation.sizes) calls.add_size(size);
  for (std::size_t at = 0; at < invocation.operands.size(); ++at) {
    const Tensor& tensor = *invocation.operands[at].tensor;
    const Entry& entry = *inputs.of_operands[at];
    const std::int64_t cell = std::max<std::int64_t>(-1, entry.cell->number - tape_->origin().cell);
    calls.add_key(mix(mix(cell, tensor.place.type), pattern_of(tensor.place)));
    calls.add_key(2 * tensor.needs_gradient + (entry.cell->producer != nullptr));
    for (const std::int64_t size : tensor.place.shape) calls.add_size(size);
    tape_->reads_history |=
        tensor.needs_gradient && !entry.is_weight && entry.maker.lock() != owner;
  }
}

// Returns null if the call is not safe to repeat.
CallPtr Recorder::new_call(const Invocation& invocation, const Inputs& inputs) {
  const Operation& operation = *invocation.operation;
  const auto is_pinned = [](const EntryPtr& entry) { return !entry->cell->producer; };
  // A call that reads a custom function's scratch buffer is not repeated, or the buffer would stay.
  const auto is_scratch = [&](const EntryPtr& entry) {
    return entry->function && entry->function == invocation.in_function && is_pinned(entry);
  };
  if (std::ranges::any_of(inputs.read, is_scratch) || !operation.is_trusted ||
      experience_->untrusted_operations.contains(operation.key) ||
      invocation.has_own_random_state || !invocation.is_plain ||
      std::ranges::any_of(inputs.read, &Entry::is_changing) ||
      std::ranges::any_of(inputs.written, is_pinned)) {
    return nullptr;
  }
  std::vector<CellPtr> cells;
  for (const EntryPtr& entry : inputs.read) cells.push_back(entry->cell);
  for (const EntryPtr& entry : inputs.written) cells.push_back(entry->cell);
  auto call = std::make_shared<Call>(std::move(cells));
  call->number = tape_->call_count++;
  call->operation = &operation;
  call->layer = layers_.back().layer;
  call->segment = tape_->segment;
  return call;
}

void Recorder::overwrite(const Inputs& inputs) {
  Key mark = ~tape_->mark;
  for (const auto* entries : {&inputs.written, &inputs.statistics}) {
    for (const EntryPtr& entry : *entries) {
      if (entry->is_buffer && !owner->copies.contains(entry->id)) {
        storages_->make_room(entry->cell->bytes);
        Pass::Copy copy{entry->storage->hold(), std::make_shared<Cell>()};
        copy.before->buffer = copy.original->clone();
        storages_->pinned.add(copy.before, entry->cell->bytes);
        owner->copies.emplace(entry->id, std::move(copy));
      }
      storages_->split(*entry, mark = mix(mark, 0));
    }
  }
}

// Returns the weights among the tensors that are large enough to offload. Their size is noted even
// with no offloader, so that a refusal can say what offloading would reach.
std::vector<StorageId> Recorder::weights_among(std::span<const Tensor* const> tensors) {
  std::vector<StorageId> weights;
  Bytes bytes = 0;
  for (const Tensor* tensor : tensors) {
    if (!storages_->residents.weights.contains(tensor->storage)) continue;
    if (is_among(weights, tensor->storage)) continue;
    if (const Bytes own = tensor->storage_bytes(); own >= least_moved_bytes) {
      weights.push_back(tensor->storage);
      bytes += own;
    }
  }
  experience_->most_weight_bytes = std::max(experience_->most_weight_bytes, bytes);
  return weights;
}

// Returns the call's cost, unless it has to be measured.
std::optional<Cost> Recorder::make_room_for(Invocation& invocation, Key key,
                                            std::optional<Cost> borrowed, const Call* call,
                                            bool is_recorded) {
  const Operation& operation = *invocation.operation;
  const Cost* own = experience_->costs.find(key);
  const std::optional<Cost> cost = own != nullptr ? *own : borrowed;
  // Measuring is slow anyway, so running forward again is cheap next to a wrong guess. Small calls
  // beside the model are spared, since each new length brings some and needs no plan.
  if (!cost && !operation.is_collective && storages_->kept.bytes() > 0 &&
      (is_recorded || is_large(invocation))) {
    storages_->evict();
  }
  const auto peak_bytes = [&] {
    if (cost && !operation.has_dynamic_shape) return cost->peak_bytes;
    if (!cost && is_erratic(operation)) return all_possible_room;
    const Bytes input_bytes = input_bytes_of(invocation);
    const Bytes output_bytes = invocation.guess_output_bytes(input_bytes);
    return experience_->costs.guess_peak(operation, input_bytes, output_bytes);
  };
  std::vector<StorageId> weights;
  if (storages_->offloader || !tape_->calls.is_on_a_route()) {
    std::vector<const Tensor*> tensors;
    for (const auto& [tensor, role] : invocation.operands) tensors.push_back(tensor);
    weights = weights_among(tensors);
  }
  if (invocation.in_function && !weights.empty()) {
    std::ranges::copy(weights, std::back_inserter(owner->weights[*invocation.in_function]));
  }
  // An unrecorded call is a visit only if it reads weights. Such calls vary between steps, and
  // would shift the positions of the moves.
  if (storages_->offloader && (is_recorded || !weights.empty())) {
    tape_->visit({storages_->clock(), call != nullptr ? std::optional(call->number) : std::nullopt,
                  layers_.back().layer, std::move(weights), cost ? cost->seconds : 0},
                 peak_bytes());
  } else if (storages_->offloader || storages_->kept.bytes() > 0) {
    storages_->make_room(peak_bytes());
  }
  return operation.is_collective ? Cost{} : cost;
}

Cost Recorder::measure(Invocation& invocation, Key key) {
  Cost cost = invocation.measure();
  std::vector<StorageId> counted = storages_of(invocation);
  Bytes made = 0;
  for (const Tensor* result : invocation.results().tensors) {
    if (!is_among(counted, result->storage)) made += result->storage_bytes();
    counted.push_back(result->storage);
  }
  cost.workspace = std::max<Bytes>(0, cost.peak_bytes - made);
  experience_->costs.note_workspace(*invocation.operation, cost.workspace,
                                    input_bytes_of(invocation) + made);
  experience_->costs.add(key, cost);
  return cost;
}

void Recorder::connect(const CallPtr& call, Invocation& invocation, const Inputs& inputs,
                       std::span<const EntryPtr> outputs, std::span<const std::size_t> positions) {
  std::vector<EntryPtr> order = inputs.read;
  for (const EntryPtr& entry : inputs.written) {
    call->writes.push_back({order.size(), entry->cell});
    order.push_back(entry);
  }
  std::vector<std::optional<std::size_t>> sources;
  for (std::size_t at = 0; at < inputs.of_operands.size(); ++at) {
    const auto found = std::ranges::find(order, inputs.of_operands[at]);
    const Invocation::Operand& operand = invocation.operands[at];
    const bool is_given = found != order.end() && operand.role != Role::statistic;
    sources.push_back(is_given ? std::optional<std::size_t>(found - order.begin()) : std::nullopt);
    if (operand.role == Role::statistic) call->made_bytes += operand.tensor->bytes;
  }
  call->kernel = invocation.kernel(sources, positions);
  for (const EntryPtr& entry : outputs) call->outputs.push_back(entry->cell);
  const bool is_fixed = !order.empty() && std::ranges::all_of(call->inputs, &Cell::is_fixed);
  for (const auto& entries : {outputs, std::span(inputs.written)}) {
    for (const EntryPtr& entry : entries) {
      entry->cell->is_fixed = is_fixed;
      entry->cell->producer = call;
      call->made_bytes += entry->cell->bytes;
      tape_->index(entry->cell);
    }
  }
  tape_->index(call);
}

void Recorder::record(Invocation& invocation) {
  const Operation& operation = *invocation.operation;
  storages_->advance();
  Frame& frame = layers_.back();
  const Key site = mix(mix(frame.layer->key, ++frame.calls), operation.key);
  const bool is_checked = experience_->needs_check(site);
  tape_->mark = mix(tape_->mark, operation.key);

  const Inputs inputs = meet_inputs(invocation);
  follow(invocation, inputs);
  note_hazards(invocation, tape_->hazards);
  const std::optional<Cost> borrowed = tape_->calls.advance();
  CallPtr call = new_call(invocation, inputs);
  if (call && invocation.draws) invocation.save_random_state();
  const Bytes level = storages_->level();
  overwrite(inputs);

  std::vector<EntryPtr> checked;
  if (is_checked) {
    std::ranges::copy_if(inputs.read, std::back_inserter(checked), std::not_fn(&Entry::is_weight));
  }
  for (const EntryPtr& entry : checked) storages_->take_digest(*entry, site);
  const bool must_not_draw = is_checked && call && !invocation.draws;
  const Key random_state = must_not_draw ? invocation.random_state() : 0;

  const Key key = cost_key_of(invocation);
  const std::optional<Cost> known = make_room_for(invocation, key, borrowed, call.get(), true);
  if (known) invocation.run();
  Cost cost = known ? *known : measure(invocation, key);

  bool did_more = must_not_draw && invocation.random_state() != random_state;
  for (const EntryPtr& entry : checked) did_more |= storages_->has_changed_unseen(*entry);
  if (did_more) {
    experience_->untrusted_operations.insert(operation.key);
    call.reset();
  }
  if (!known && call && !invocation.draws && inputs.written.empty() && inputs.statistics.empty()) {
    const Cost again = invocation.measure_again();
    cost.seconds = std::min(cost.seconds, again.seconds);
    if (again.peak_bytes > 0) {  // a GPU's first run may try out algorithms in whatever is free
      cost.workspace = std::max<Bytes>(0, cost.workspace + again.peak_bytes - cost.peak_bytes);
      cost.peak_bytes = again.peak_bytes;
    }
    experience_->costs.add(key, cost);
  }
  if (!tape_->visits.empty()) tape_->visits.back().seconds = cost.seconds;
  tape_->calls.note_cost(operation.is_trusted ? key : 0, cost);

  const Invocation::Results& results = invocation.results();
  std::vector<EntryPtr> outputs;
  std::vector<std::size_t> positions;
  for (std::size_t at = 0; at < results.tensors.size(); ++at) {
    if (storages_->find(results.tensors[at]->storage)) continue;
    outputs.push_back(storages_->add(*results.tensors[at], owner, mix(tape_->mark, at)));
    outputs.back()->function = invocation.in_function;
    positions.push_back(at);
    tape_->calls.add_size(outputs.back()->cell->bytes);
  }
  bool has_grown = false;
  for (const EntryPtr& entry : inputs.written) has_grown |= storages_->note_growth(*entry);
  note_level(invocation, level, cost);
  const bool awaits_kernel = operation.only_allocates && invocation.in_function;
  if (call && !has_grown && results.is_plain && !results.is_decision && !awaits_kernel) {
    call->cost = cost;
    connect(call, invocation, inputs, outputs, positions);
  }
  outputs.insert(outputs.end(), inputs.written.begin(), inputs.written.end());
  for (const EntryPtr& entry : outputs) {
    entry->is_blank = operation.only_allocates;
    if (is_checked && !entry->is_weight) storages_->take_digest(*entry, site);
    storages_->loosen(*entry);
  }
}

void Recorder::count(Invocation& invocation, bool is_of_step) {
  storages_->advance();
  if (!is_of_step) note_hazards(invocation, tape_->hazards);  // the step's are always counted
  for (const auto& [tensor, role] : invocation.operands) {
    if (role != Role::read) tape_->note_write(tensor->storage);
    if (is_of_step && !invocation.operation->picks) storages_->notice(*tensor, owner);
  }
  const Bytes level = storages_->level();
  const Key key = cost_key_of(invocation);
  const std::optional<Cost> known = make_room_for(invocation, key, std::nullopt, nullptr, false);
  if (known) invocation.run();
  const Cost cost = known ? *known : measure(invocation, key);
  const std::vector<StorageId> given = storages_of(invocation);
  for (const Tensor* result : invocation.results().tensors) {
    if (is_among(given, result->storage) || storages_->find(result->storage)) continue;
    storages_->add(*result, owner, 0)->is_unrelated = true;
  }
  note_level(invocation, level, cost);
}

void Recorder::allow(Bytes peak_bytes, std::span<const Tensor* const> inputs) {
  storages_->advance();
  std::vector<StorageId> weights = weights_among(inputs);
  if (storages_->offloader && !weights.empty()) {
    tape_->visit({storages_->clock(), {}, layers_.back().layer, std::move(weights)}, peak_bytes);
  } else {
    storages_->make_room(peak_bytes);
  }
  note_level(storages_->level() + peak_bytes);
}

void Recorder::take_result(const Tensor& tensor) {
  if (!storages_->find(tensor.storage)) storages_->add(tensor, owner, 0);
  tape_->calls.add_size(tensor.bytes);
}

BufferPtr Recorder::recall(const Saved& saved) {
  storages_->advance();
  if (storages_->find(saved.entry->id) == saved.entry) return nullptr;
  const CellPtr cell = saved.entry->cell;
  tape_->calls.add_key(cell->number - tape_->origin().cell);
  const std::optional<Cost> borrowed = tape_->calls.advance();
  const Cost cost = borrowed ? *borrowed : Cost{.peak_bytes = peak_of_remaking(cell)};
  tape_->calls.note_cost(0, cost);
  if (!cell->buffer) storages_->make_room(cost.peak_bytes);
  BufferPtr buffer = cell->buffer ? cell->buffer : remake_with_spares(cell, cost.peak_bytes);
  note_level(storages_->level() + cost.peak_bytes);
  return buffer;
}

// Remakes a cell. With no plan, each cell would be remade all the way from the batch, so the cells
// just before this one, which backward reads next, are kept in up to half the free room.
BufferPtr Recorder::remake_with_spares(const CellPtr& cell, Bytes peak_bytes) {
  std::vector<CellPtr> cells{cell};
  if (storages_->allowance.marks.empty()) {
    Bytes room = (storages_->free_bytes() - peak_bytes) / 2;
    const auto calls = calls_behind(cells, [](const Cell& each) { return !!each.buffer; });
    for (auto call = calls.rbegin(); call != calls.rend() && room > 0; ++call) {
      for (const CellPtr& each : (*call)->made()) {
        const bool is_in_hand = std::ranges::count(storages_->made(), each, &Entry::cell) > 0;
        if (each == cell || each->buffer || is_in_hand) continue;
        room -= storages_->block_of(*each);
        if (room >= 0) cells.push_back(each);
      }
    }
  }
  const std::vector<BufferPtr> buffers = remake(cells, storages_->offloader.get());
  for (std::size_t at = 1; at < cells.size(); ++at) {
    cells[at]->buffer = buffers[at];
    storages_->kept.add(cells[at], storages_->block_of(*cells[at]));
  }
  return buffers.front();
}

void Recorder::note_level(Bytes bytes) {
  owner->levels.push_back({storages_->clock(), bytes});
  owner->peak_bytes = std::max(owner->peak_bytes, bytes + storages_->kept.bytes());
}

void Recorder::note_level(const Invocation& invocation, Bytes level_before, const Cost& cost) {
  watch_heap(cost.peak_bytes);
  ++tape_->activity.calls;
  tape_->activity.large_calls += input_bytes_of(invocation) >= large_call_bytes;
  tape_->activity.kernel_seconds += cost.seconds;
  const Bytes level = storages_->level();
  tape_->activity.made_bytes += std::max<Bytes>(0, level - level_before);
  note_level(level + block_bytes(cost.workspace, storages_->rounding));
  if (!invocation.in_function) return;
  FunctionUse& use =
      owner->functions.try_emplace(*invocation.in_function, FunctionUse{level_before})
          .first->second;
  use.peak_bytes = std::max(use.peak_bytes, level + cost.workspace - use.level_before);
  use.made_bytes += std::max<Bytes>(0, level - level_before);
}

}  // namespace remate::tape
