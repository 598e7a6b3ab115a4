#include "tape/cells.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

namespace remate::tape {
namespace {

std::string site_of(const Call& call) {
  const std::string& layer = call.layer->name;
  return fmt::format("{} in {}", call.operation->kind, layer.empty() ? "the model" : layer);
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

// Takes back the buffers that some cells were given for a while.
struct Loans {
  ~Loans() {
    for (const CellPtr& cell : cells) cell->buffer.reset();
  }

  std::vector<CellPtr> cells;
};

}  // namespace

void Ledger::add(const CellPtr& cell, Bytes size) {
  if (cells_.size() >= sweep_at_) {
    std::erase_if(cells_, [](const auto& each) { return each.expired(); });
    sweep_at_ = 2 * cells_.size() + 1024;
  }
  cells_.push_back(cell);
  cell->ledger = total_;
  cell->ledger_bytes = size;
  *total_ += size;
}

std::vector<CellPtr> Ledger::take_all() {
  std::vector<CellPtr> living;
  for (const auto& each : std::exchange(cells_, {})) {
    if (CellPtr cell = each.lock()) living.push_back(std::move(cell));
  }
  total_ = std::make_shared<Bytes>(0);
  return living;
}

Cell::~Cell() {
  if (ledger) *ledger -= ledger_bytes;
}

Call::Call(std::vector<CellPtr> read) : inputs(std::move(read)) {
  for (const CellPtr& cell : inputs) ++cell->readers;
}

// A long chain of calls would overflow the stack, so the outermost destructor drops them all.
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

Unsupported changed_input(const Call& call) {
  return Unsupported(fmt::format(
      "Remate must run {} again for backward, but a weight or input of it was modified by an "
      "inplace operation after the forward pass: make that change after backward, or make it to a "
      "clone()",
      site_of(call)));
}

void repeat(const Call& call, const CellTest& is_dying) {
  std::vector<BufferPtr> inputs;
  inputs.reserve(call.inputs.size());
  for (const CellPtr& cell : call.inputs) inputs.push_back(held_buffer(*cell, call));
  for (const Call::Write& write : call.writes) {
    if (!is_dying(*call.inputs[write.input])) inputs[write.input] = inputs[write.input]->clone();
  }
  const std::vector<BufferPtr> outputs = call.kernel->run(inputs);
  const auto give = [&](const std::weak_ptr<Cell>& each, const BufferPtr& buffer) {
    const CellPtr cell = each.lock();
    if (cell && cell->producer.get() == &call && !cell->buffer) cell->buffer = buffer;
  };
  for (const Call::Write& write : call.writes) give(write.result, inputs[write.input]);
  for (std::size_t at = 0; at < outputs.size(); ++at) give(call.outputs[at], outputs[at]);
}

std::vector<BufferPtr> remake(std::span<const CellPtr> cells) {
  const std::vector<CallPtr> calls =
      calls_behind(cells, [](const Cell& cell) { return cell.buffer != nullptr; });
  Loans loans;
  std::unordered_map<const Cell*, const Call*> last_use;
  for (const CallPtr& call : calls) {
    for (const CellPtr& cell : call->inputs) {
      if (last_use.contains(cell.get())) last_use[cell.get()] = call.get();
    }
    for (const CellPtr& cell : call->made()) {
      if (cell->buffer) continue;
      loans.cells.push_back(cell);
      last_use[cell.get()] = call.get();
    }
  }
  for (const CellPtr& cell : cells) last_use.erase(cell.get());
  for (const CallPtr& call : calls) {
    const auto is_dying = [&](const Cell& cell) {
      const auto use = last_use.find(&cell);
      return use != last_use.end() && use->second == call.get();
    };
    repeat(*call, is_dying);
    for (const auto& touched : {call->inputs, call->made()}) {
      for (const CellPtr& cell : touched) {
        if (is_dying(*cell)) cell->buffer.reset();
      }
    }
  }
  std::vector<BufferPtr> buffers;
  for (const CellPtr& cell : cells) buffers.push_back(cell->buffer);
  return buffers;
}

}  // namespace remate::tape
