#include "tape/cells.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "runtime/heap.hpp"
#include "tape/offloader.hpp"

namespace remate::tape {
namespace {

std::string site_of(const Call& call) {
  const std::string& layer = call.layer->name;
  return fmt::format("{} in {}", call.operation->kind, layer.empty() ? "the model" : layer);
}

Unsupported changed_input(const Call& call) {
  return Unsupported(fmt::format(
      "Remate must run {} again for backward, but a weight or input of it was modified by an "
      "inplace operation after the forward pass: make that change after backward, or make it to a "
      "clone()",
      site_of(call)));
}

const BufferPtr& held_buffer(const Cell& cell, const Call& reader) {
  if (!cell.is_intact()) throw changed_input(reader);
  if (!cell.producer && !cell.is_at_hand()) {
    throw Unsupported(fmt::format(
        "Remate must run {} again, but the storage of one of its weights has been freed",
        site_of(reader)));
  }
  return cell.buffer;
}

// On leaving its scope, drops the buffers that `remake` gave to cells along the way.
struct Loans {
  ~Loans() {
    for (const CellPtr& cell : cells) cell->buffer.reset();
  }

  std::vector<CellPtr> cells;
};

// The calls that make some cells from the given ones, and the last call to use each cell between.
struct Recipe {
  Recipe(std::span<const CellPtr> cells, const CellTest& is_given)
      : calls(calls_behind(cells, is_given)) {
    for (const CallPtr& call : calls) {
      for (const CellPtr& cell : call->inputs) {
        if (last_use.contains(cell.get())) last_use[cell.get()] = call.get();
      }
      for (const CellPtr& cell : call->made()) {
        if (is_given(*cell)) continue;
        made.push_back(cell);
        last_use[cell.get()] = call.get();
      }
    }
    for (const CellPtr& cell : cells) last_use.erase(cell.get());
  }

  bool dies_with(const Cell& cell, const Call& call) const {
    const auto use = last_use.find(&cell);
    return use != last_use.end() && use->second == &call;
  }

  std::vector<CellPtr> dying_with(const Call& call) const {
    std::vector<CellPtr> cells = call.made();
    cells.insert(cells.end(), call.inputs.begin(), call.inputs.end());
    std::erase_if(cells, [&](const CellPtr& cell) { return !dies_with(*cell, call); });
    return cells;
  }

  std::vector<CallPtr> calls;
  std::vector<CellPtr> made;
  std::unordered_map<const Cell*, const Call*> last_use;
};

}  // namespace

void Ledger::add(const CellPtr& cell, Bytes size) {
  if (cells_.size() >= sweep_at_) {
    std::erase_if(cells_, [](const auto& each) { return each.expired(); });
    sweep_at_ = 2 * cells_.size() + 1024;
  }
  remove(*cell);
  cells_.push_back(cell);
  cell->ledger = total_;
  cell->ledger_bytes = size;
  *total_ += size;
}

void Ledger::remove(Cell& cell) {
  if (const auto total = std::exchange(cell.ledger, nullptr)) *total -= cell.ledger_bytes;
}

std::vector<CellPtr> Ledger::take_all() {
  std::vector<CellPtr> living;
  for (const auto& each : std::exchange(cells_, {})) {
    CellPtr cell = each.lock();
    if (!cell || cell->ledger != total_) continue;
    remove(*cell);
    living.push_back(std::move(cell));
  }
  return living;
}

Cell::~Cell() {
  Ledger::remove(*this);
}

Call::Call(std::vector<CellPtr> read) : inputs(std::move(read)) {
  for (const CellPtr& cell : inputs) ++cell->readers;
}

// Destroying a long chain of calls recursively would overflow the stack, so nested destructors hand
// their inputs to the outermost one, which drops them in a loop.
Call::~Call() {
  thread_local std::vector<CellPtr>* outer = nullptr;
  for (const CellPtr& cell : inputs) --cell->readers;
  if (outer != nullptr) {
    std::ranges::move(inputs, std::back_inserter(*outer));
    return;
  }
  outer = &inputs;
  while (!inputs.empty()) {
    const CellPtr last = std::move(inputs.back());
    inputs.pop_back();
  }
  outer = nullptr;
}

std::vector<CellPtr> Call::made() const {
  std::vector<CellPtr> cells;
  const auto add = [&](const std::weak_ptr<Cell>& each) {
    CellPtr cell = each.lock();
    if (cell && cell->producer.get() == this) cells.push_back(std::move(cell));
  };
  for (const Write& write : writes) add(write.result);
  for (const auto& output : outputs) add(output);
  return cells;
}

std::vector<CallPtr> calls_behind(std::span<const CellPtr> cells, const CellTest& is_given) {
  std::unordered_set<const Call*> seen;
  std::vector<CallPtr> found;
  const auto visit = [&](std::span<const CellPtr> some) {
    for (const CellPtr& cell : some) {
      if (cell->producer && !is_given(*cell) && seen.insert(cell->producer.get()).second) {
        found.push_back(cell->producer);
      }
    }
  };
  visit(cells);
  for (std::size_t next = 0; next < found.size();) visit(found[next++]->inputs);
  std::ranges::sort(found, {}, &Call::number);
  return found;
}

void check_inputs(std::span<const CallPtr> calls) {
  for (const CallPtr& call : calls) {
    for (const CellPtr& cell : call->inputs) {
      if (!cell->producer && !cell->is_intact()) throw changed_input(*call);
    }
  }
}

void repeat(const Call& call, const CellTest& is_dying) {
  std::vector<BufferPtr> inputs;
  inputs.reserve(call.inputs.size());
  for (const CellPtr& cell : call.inputs) inputs.push_back(held_buffer(*cell, call));
  for (const Call::Write& write : call.writes) {
    if (!is_dying(*call.inputs[write.input])) inputs[write.input] = inputs[write.input]->clone();
  }
  const std::vector<BufferPtr> outputs = call.kernel->run(inputs);
  watch_heap(call.cost.peak_bytes);
  const auto give = [&](const std::weak_ptr<Cell>& each, const BufferPtr& buffer) {
    const CellPtr cell = each.lock();
    if (cell && cell->producer.get() == &call && !cell->buffer) cell->buffer = buffer;
  };
  for (const Call::Write& write : call.writes) give(write.result, inputs[write.input]);
  for (std::size_t at = 0; at < outputs.size(); ++at) give(call.outputs[at], outputs[at]);
}

std::vector<BufferPtr> remake(std::span<const CellPtr> cells, Offloader* offloader) {
  const Recipe recipe(cells, [](const Cell& cell) { return cell.buffer != nullptr; });
  const Loans loans{recipe.made};
  for (const CallPtr& call : recipe.calls) {
    repeat(*call, [&](const Cell& cell) { return recipe.dies_with(cell, *call); });
    for (const CellPtr& cell : recipe.dying_with(*call)) cell->buffer.reset();
    for (const CellPtr& cell : call->inputs) {
      if (offloader != nullptr) offloader->sweep(cell->weight);
    }
  }
  std::vector<BufferPtr> buffers;
  for (const CellPtr& cell : cells) buffers.push_back(cell->buffer);
  return buffers;
}

Bytes peak_of_remaking(const CellPtr& cell) {
  const Recipe recipe({&cell, 1}, [](const Cell& /*cell*/) { return false; });
  Bytes level = 0, peak = 0;
  for (const CallPtr& call : recipe.calls) {
    peak = std::max(peak, level + call->made_bytes + call->cost.workspace);
    for (const CellPtr& each : call->made()) level += each->bytes;
    for (const CellPtr& each : recipe.dying_with(*call)) level -= each->bytes;
  }
  return peak;
}

}  // namespace remate::tape
