#include "tape/program.hpp"

#include <algorithm>

namespace remate::tape {

bool Script::is_ready() const {
  return std::ranges::all_of(program->kept, [&](std::size_t at) { return !!cells[at]->buffer; });
}

std::optional<std::size_t> Replay::stage_of(const Saved& saved) const {
  const auto found = program().stage_of_saved.find(saved.number - origin_.saved);
  if (found == program().stage_of_saved.end()) return std::nullopt;
  return found->second;
}

std::map<NodeNumber, std::size_t> Replay::hooked_stages() const {
  std::map<NodeNumber, std::size_t> hooked;
  for (std::size_t at = 0; at < program().stages.size(); ++at) {
    if (program().stages[at].needs_hook) hooked[node_of(at)] = at;
  }
  return hooked;
}

bool Replay::frees(const Program::Action& action, const Cell& cell) const {
  return std::ranges::any_of(action.frees,
                             [&](std::size_t at) { return script_.cells[at].get() == &cell; });
}

CellPtr Replay::find_cell(std::int64_t number) const {
  const auto found = cells_by_number_.find(number);
  return found == cells_by_number_.end() ? nullptr : found->second;
}

void Replay::begin_moves(bool is_ready) {
  const Program& own = program();
  if (!offloader_ || !own.moves_after_rerun) return;
  for (const CellPtr& cell : script_.cells) cells_by_number_[cell->number - origin_.cell] = cell;
  const MoveScriptPtr& moves = is_ready && own.moves ? own.moves : own.moves_after_rerun;
  if (own.moves) offloader_->expect(*own.moves);
  cut_ = moves->cut;
  const auto find = [this](std::int64_t number) { return find_cell(number); };
  offloader_->follow(moves, is_ready ? cut_ + 1 : 1, find, script_.cells);
}

void Replay::make_moves(std::int64_t step) const {
  if (!offloader_) return;
  offloader_->reach(cut_ + step, [this](std::int64_t number) { return find_cell(number); });
}

void Replay::perform(const Program::Action& action) const {
  if (action.call) {
    make_moves(action.step);
    repeat(*script_.calls[*action.call], [&](const Cell& cell) { return frees(action, cell); });
  }
  for (const std::size_t at : action.frees) script_.cells[at]->buffer.reset();
}

void Replay::begin(const std::vector<CellPtr>& kept) {
  const bool is_ready = script_.is_ready();
  std::unordered_set<const Cell*> staying;
  for (const auto* positions : {&program().kept, &program().carried}) {
    for (const std::size_t at : *positions) staying.insert(script_.cells[at].get());
  }
  for (const CellPtr& cell : kept) {
    if (!is_ready || !staying.contains(cell.get())) cell->buffer.reset();
  }
  begin_moves(is_ready);
  if (is_ready) return;
  for (const Program::Action& action : program().forward) perform(action);
}

void Replay::reach(std::size_t stage) {
  copies_.clear();
  while (has_work_before(stage)) perform(program().actions[next_++]);
  make_moves(program().stages[stage].step);
}

void Replay::leave(std::size_t stage) {
  copies_.clear();
  const Program::Stage& own = program().stages[stage];
  while (own.start <= next_ && next_ < own.end) perform(program().actions[next_++]);
}

BufferPtr Replay::lend(const Saved& saved, const Cell& cell) {
  const std::optional<std::size_t> stage = stage_of(saved);
  if (!stage || !cell.buffer) return nullptr;
  const std::vector<std::int64_t>& lent = program().stages[*stage].lent;
  if (std::ranges::find(lent, saved.number - origin_.saved) == lent.end()) return nullptr;
  BufferPtr& copy = copies_[&cell];
  if (!copy) copy = cell.buffer->clone();
  return copy;
}

bool Replay::is_last_use(const Saved& saved, const Cell& cell) const {
  const std::optional<std::size_t> stage = stage_of(saved);
  if (!stage) return false;
  const Program::Stage& own = program().stages[*stage];
  return own.start == next_ && next_ < own.end && frees(program().actions[next_], cell);
}

std::vector<CellPtr> Replay::end() {
  std::vector<CellPtr> carried;
  std::unordered_set<const Cell*> staying;
  for (const std::size_t at : program().carried) {
    staying.insert(script_.cells[at].get());
    if (script_.cells[at]->buffer) carried.push_back(script_.cells[at]);
  }
  for (const CallPtr& call : script_.calls) {
    for (const CellPtr& cell : call->made()) {
      if (!staying.contains(cell.get())) cell->buffer.reset();
    }
  }
  if (offloader_) offloader_->settle();
  return carried;
}

}  // namespace remate::tape
