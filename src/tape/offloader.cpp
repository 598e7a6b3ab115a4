#include "tape/offloader.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

namespace remate::tape {
namespace {

using ActionKind = MoveScript::Action::Kind;

constexpr std::int64_t everything = std::numeric_limits<std::int64_t>::max();

}  // namespace

Offloaded::Offloaded(std::unique_ptr<Mover> mover, Bytes bytes, std::shared_ptr<Bytes> away_total)
    : mover_(std::move(mover)), bytes_(bytes), away_total_(std::move(away_total)) {}

Offloaded::~Offloaded() {
  set(State::present);
}

void Offloaded::set(State state) {
  *away_total_ -= is_away() ? bytes_ : 0;
  state_ = state;
  *away_total_ += is_away() ? bytes_ : 0;
}

void Offloaded::store() {
  if (state_ == State::storing || is_away()) return;
  settle();
  set(State::storing);
  mover_->begin_store();
}

void Offloaded::free() {
  if (is_away()) return;
  if (state_ == State::loading) settle();
  set(State::storing);
  settle();
}

void Offloaded::load() {
  if (state_ == State::storing) settle();
  if (!is_away()) return;
  set(State::loading);
  mover_->begin_load();
}

void Offloaded::await() {
  if (state_ == State::storing) settle();
  if (is_away()) set(State::loading);
  settle();
}

// If the mover throws, the transfer is still under way, and is finished the next time.
void Offloaded::settle() {
  if (state_ == State::storing) {
    mover_->finish_store();
    set(State::away);
  } else if (state_ == State::loading) {
    mover_->finish_load();
    set(State::present);
  }
}

void Offloaded::sweep() {
  if (is_away()) mover_->finish_store();
}

void Offloaded::restore() {
  if (state_ == State::restored) return;
  free();
  mover_->restore();
  set(State::restored);
}

void Offloader::set_residents(std::shared_ptr<const Movables> movables,
                              std::vector<std::unique_ptr<Mover>> movers) {
  settle();
  script_.reset();
  residents_.clear();
  weights_.clear();
  borrowed_.clear();
  resident_bytes_ = 0;
  movables_ = std::move(movables);
  for (const auto& [name, weight, bytes] : movables_->residents) {
    const std::size_t at = residents_.size();
    if (weight != nullptr) weights_[weight] = at;
    residents_.push_back(
        {std::make_unique<Offloaded>(std::move(movers.at(at)), bytes, away_total_)});
    resident_bytes_ += bytes;
  }
  shed(everything);
}

Offloaded& Offloader::offloaded(Buffer& buffer) {
  if (!buffer.offloaded) {
    buffer.offloaded = std::make_shared<Offloaded>(mover_for_(buffer), buffer.size(), away_total_);
  }
  return *buffer.offloaded;
}

void Offloader::expect(const MoveScript& script) {
  if (script.movables != movables_) return;
  for (const std::size_t at : script.away) residents_[at].is_expected = true;
  for (const MoveScript::Action& action : script.actions) {
    if (!action.is_cell) residents_[action.target].is_expected = true;
  }
}

void Offloader::follow(MoveScriptPtr script, std::int64_t position, const FindCell& find_cell,
                       std::span<const CellPtr> cells, const Room& room) {
  script_.reset();
  sweep();
  if (!script || script->movables != movables_) {
    shed(everything);
    return;
  }
  expect(*script);
  borrowed_.clear();
  // Find each cell's and resident's latest move before `position`.
  std::map<std::pair<bool, std::int64_t>, ActionKind> latest;
  for (const std::size_t at : script->away) latest[{false, at}] = ActionKind::free;
  const std::vector<MoveScript::Action>& actions = script->actions;
  for (next_ = 0; next_ < actions.size() && actions[next_].position < position; ++next_) {
    latest[{actions[next_].is_cell, actions[next_].target}] = actions[next_].kind;
  }
  std::unordered_set<const Offloaded*> leaving;
  for (const auto& [key, kind] : latest) {
    if (kind != ActionKind::store && kind != ActionKind::free) continue;
    const CellPtr cell = key.first && find_cell ? find_cell(key.second) : nullptr;
    if (key.first && !(cell && cell->buffer)) continue;
    Offloaded& own = cell ? offloaded(*cell->buffer) : *residents_[key.second].own;
    kind == ActionKind::free ? own.free() : own.store();
    leaving.insert(&own);
  }
  for (const Resident& each : residents_) {
    if (room && each.own->is_away() && room() < each.own->bytes()) continue;
    if (!each.is_expected && position == 0) each.own->restore();
    if (!leaving.contains(each.own.get())) each.own->load();
  }
  for (const CellPtr& cell : cells) {
    Offloaded* const own = cell->buffer ? cell->buffer->offloaded.get() : nullptr;
    if (own != nullptr && !leaving.contains(own)) own->await();
  }
  script_ = std::move(script);
  position_ = position;
}

void Offloader::reach(std::int64_t position, const FindCell& find_cell, const Room& room) {
  const MoveScriptPtr script = script_;
  if (!script || position < position_) return;
  position_ = position;
  for (; next_ < script->actions.size() && script->actions[next_].position <= position; ++next_) {
    const MoveScript::Action& action = script->actions[next_];
    const CellPtr cell = action.is_cell && find_cell ? find_cell(action.target) : nullptr;
    if (action.is_cell && !(cell && cell->buffer)) continue;
    Offloaded& own = cell ? offloaded(*cell->buffer) : *residents_[action.target].own;
    if (!cell) std::erase(borrowed_, action.target);
    if (action.kind == ActionKind::store) {
      own.store();
    } else if (action.kind == ActionKind::free) {
      own.free();
    } else if (action.kind == ActionKind::await) {
      if (!room || !own.is_away()) own.await();
    } else if (!room || room() >= own.bytes()) {
      own.load();
    }
  }
}

void Offloader::reach_call(std::int64_t call, const FindCell& find_cell, const Room& room) {
  if (script_ && 1 + call < script_->cut) reach(1 + call, find_cell, room);
}

void Offloader::begin_update(std::size_t update) {
  give_back();
  const bool is_planned =
      script_ && position_ >= script_->cut && position_ < script_->updates.at(update);
  if (is_planned) reach(script_->updates[update]);
  const std::vector<std::size_t>& needed = movables_->updates.at(update).residents;
  // Without a plan, the other residents go out to make room. Restored ones may stay, since the plan
  // has left room for them.
  const bool has_room = is_planned || (script_ && script_->empty());
  for (std::size_t at = 0; !has_room && at < residents_.size(); ++at) {
    if (residents_[at].is_expected && std::ranges::count(needed, at) == 0)
      residents_[at].own->free();
  }
  for (const std::size_t at : needed) borrow(at);
}

void Offloader::end_update(std::size_t update) {
  give_back();
  if (script_ && position_ == script_->updates.at(update)) {
    reach(update + 1 < script_->updates.size() ? position_ : everything);
  }
}

void Offloader::settle() {
  for (const Resident& each : residents_) each.own->settle();
}

std::vector<std::size_t> Offloader::positions_of(std::span<const StorageId> weights) const {
  std::vector<std::size_t> positions;
  for (const StorageId id : weights) {
    if (const auto found = weights_.find(id); found != weights_.end()) {
      positions.push_back(found->second);
    }
  }
  return positions;
}

void Offloader::borrow(std::size_t resident) {
  Offloaded& own = *residents_[resident].own;
  own.settle();
  if (own.is_away()) borrowed_.push_back(resident);
  own.await();
}

void Offloader::borrow(std::span<const StorageId> weights) {
  for (const std::size_t at : positions_of(weights)) borrow(at);
}

void Offloader::give_back(std::span<const StorageId> but) {
  if (borrowed_.empty()) return;
  const std::vector<std::size_t> staying = positions_of(but);
  for (const std::size_t at : std::vector(borrowed_)) {
    if (std::ranges::count(staying, at) > 0) continue;
    residents_[at].own->free();
    std::erase(borrowed_, at);
  }
}

Bytes Offloader::missing_bytes(std::span<const StorageId> weights) const {
  Bytes bytes = 0;
  for (const std::size_t at : positions_of(weights)) {
    bytes += residents_[at].own->is_away() ? residents_[at].own->bytes() : 0;
  }
  return bytes;
}

// Sheds from the end of the list, where the optimizer's state is, since that is needed latest.
Bytes Offloader::shed(Bytes bytes, std::span<const StorageId> but) {
  const std::vector<std::size_t> staying = positions_of(but);
  Bytes freed = 0;
  for (const bool is_expected : {true, false}) {
    for (std::size_t at = residents_.size(); at-- > 0 && freed < bytes;) {
      Offloaded& own = *residents_[at].own;
      if (own.is_away() || residents_[at].is_expected != is_expected) continue;
      if (std::ranges::count(staying, at) > 0) continue;
      own.free();
      freed += own.bytes();
    }
  }
  return freed;
}

void Offloader::sweep(StorageId weight) {
  for (const std::size_t at : positions_of({&weight, 1})) residents_[at].own->sweep();
}

void Offloader::sweep() {
  for (const Resident& each : residents_) each.own->sweep();
}

}  // namespace remate::tape
