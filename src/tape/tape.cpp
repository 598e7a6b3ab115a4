#include "tape/tape.hpp"

#include <algorithm>
#include <utility>

#include "runtime/heap.hpp"

namespace remate::tape {
namespace {

void add_shape(Follower& follower, const Tensor& tensor) {
  follower.add_key(mix(tensor.place.type, tensor.place.shape.size()));
  for (const std::int64_t size : tensor.place.shape) follower.add_size(size);
}

template <typename Item>
void put_at(std::vector<std::weak_ptr<Item>>& table, std::int64_t at,
            const std::shared_ptr<Item>& item) {
  if (at >= std::ssize(table)) table.resize(at + 1);
  table[at] = item;
}

template <typename Item>
bool look_up(const std::vector<std::weak_ptr<Item>>& table,
             const std::vector<std::int64_t>& numbers, std::vector<std::shared_ptr<Item>>& found) {
  for (const std::int64_t at : numbers) {
    found.push_back(0 <= at && at < std::ssize(table) ? table[at].lock() : nullptr);
    if (!found.back()) return false;
  }
  return true;
}

}  // namespace

// Autograd lets go of a node's tensors as soon as it has run, which is when the plan frees them.
Saved::~Saved() {
  if (!tape) return;
  owner->saved[slot] = nullptr;
  if (entry)
    entry->saved.erase(std::find(entry->saved.rbegin(), entry->saved.rend(), this).base() - 1);
  if (!tape->replay) return;
  if (const auto stage = tape->replay->stage_of(*this)) tape->replay->leave(*stage);
}

std::vector<PassPtr> Tape::passes() const {
  std::vector<PassPtr> living;
  for (const auto& each : passes_) {
    if (PassPtr pass = each.lock()) living.push_back(std::move(pass));
  }
  return living;
}

PassPtr Tape::add_pass(Bytes gradient_bytes) {
  std::erase_if(passes_, [](const auto& each) { return each.expired(); });
  auto pass = std::make_shared<Pass>(Pass{.step = step_, .gradient_bytes = gradient_bytes});
  passes_.push_back(pass);
  return pass;
}

std::vector<Saved*> Tape::saved() const {
  std::vector<Saved*> living;
  for (const PassPtr& pass : passes()) {
    if (pass->step == step_)
      std::ranges::copy_if(pass->saved, std::back_inserter(living), std::identity{});
  }
  return living;
}

void Tape::note_gradients(Bytes gradient_bytes) {
  storages.allowance.room += std::exchange(gradient_bytes_, gradient_bytes) - gradient_bytes;
}

bool Tape::open_step(Situation situation, const Opening& opening) {
  ++step_;
  storages.evict();
  situation_ = std::move(situation);
  origin_ = {storages.cell_count, call_count, saved_count_, opening.next_node};
  cells_.clear();
  calls_.clear();
  activity = {};
  hazards = {};
  visits.clear();
  mark = 0;
  first_keepable_ = 0;
  gradient_bytes_ = opening.gradient_bytes;
  reads_history = has_gap_ = storages.is_resting = false;

  Routes::Forecast forecast = experience->routes.forecast(situation_);
  storages.allowance = std::move(forecast.allowance);
  storages.offloader = experience->offloader;
  storages.allowance.room = std::max(storages.allowance.room, opening.budget_bytes) -
                            opening.resident_bytes - gradient_bytes_;
  Bytes left_bytes = 0;
  for (const Experience::Leftover& each : experience->leftovers) {
    if (each.storage->is_alive() && !storages.find(each.id)) left_bytes += each.bytes;
  }
  storages.allowance.room -= std::max(left_bytes, experience->earlier_bytes);
  std::erase_if(experience->earlier, [&](const auto& each) {
    return !opening.accumulates || !each.storage->is_alive();
  });
  if (storages.offloader) {
    const auto room = [this] { return storages.free_bytes(); };
    storages.offloader->follow(forecast.moves, 0, {}, {}, room);
    storages.offloader->reach(0, {}, room);
  }
  // An earlier pass that still waits for its backward is not part of any route.
  if (!forecast.is_ample || opening.must_record || may_reach_earlier_steps()) {
    is_recording_ = true;
    attach_all();
    outline.start({});
    calls.start(std::move(forecast.routes));
  } else {
    is_recording_ = false;
    has_gap_ = true;
    std::erase_if(forecast.routes, [](const RoutePtr& route) { return !route->is_ample(); });
    outline.start(std::move(forecast.routes));
    calls.lose();
  }
  return forecast.is_covered;
}

void Tape::attach_all() {
  for (const PassPtr& pass : passes()) {
    for (Saved* saved : pass->saved) {
      if (saved != nullptr && !saved->entry) saved->give_up_tensor();
    }
  }
}

void Tape::start_recording() {
  if (is_recording_) return;
  is_recording_ = true;
  experience->routes.note_stray();
  storages.allowance = {.room = storages.allowance.room};
  attach_all();
}

void Tape::note_saved(Saved& saved, Bytes bytes, const PassPtr& owner, NodeNumber node) {
  saved.owner = owner;
  saved.slot = owner->saved.size();
  owner->saved.push_back(&saved);
  saved.tape = shared_from_this();
  saved.number = saved_count_++;
  saved.node = node;
  ++activity.saved;
  outline.add_size(bytes);
  outline.add_key(node - origin_.node);
  outline.advance();
}

void Tape::save(Saved& saved, const Tensor& tensor, const PassPtr& owner, NodeNumber node) {
  note_saved(saved, tensor.bytes, owner, node);
  saved.entry = storages.meet(tensor, owner);
  saved.entry->saved.push_back(&saved);
  storages.loosen(*saved.entry);
  calls.add_key(mix(node - origin_.node, saved.entry->cell->number - origin_.cell));
  add_shape(calls, tensor);
}

void Tape::attach(Saved& saved, const Tensor& tensor) {
  const Residents& residents = storages.residents;
  const bool is_resident = tensor.is_parameter || residents.weights.contains(tensor.storage) ||
                           residents.buffers.contains(tensor.storage);
  if (!is_resident && !storages.find(tensor.storage)) storages.add(tensor, saved.owner, 0);
  saved.entry = storages.meet(tensor, saved.owner);
  saved.entry->saved.push_back(&saved);
}

void Tape::hand_over(const Tensor& tensor) {
  if (tensor.needs_gradient) {
    add_shape(outline, tensor);
    outline.advance();
  }
  const EntryPtr entry = storages.find(tensor.storage);
  if (entry && !entry->cell->watch) entry->cell->watch = tensor.watch(entry->is_weight);
}

void Tape::end_call(const Pass& pass, bool has_graph) {
  storages.advance();
  if (!has_graph && pass.saved.empty()) {  // the pass dies here, so note its peak
    for (const Level& level : pass.levels) {
      experience->graphless_peak = std::max(experience->graphless_peak, level.bytes);
    }
  }
  for (const EntryPtr& entry : storages.made()) {
    for (Saved* saved : std::vector(entry->saved)) saved->arm();
  }
}

void Tape::expose(StorageId id, bool is_lasting) {
  const EntryPtr entry = storages.find(id);
  if (!entry) return;
  storages.has_changed_unseen(*entry);
  if (entry->is_weight) {  // kernels read weights far more often than they write them
    if (const auto& offloader = storages.offloader; offloader && !visits.empty()) {
      std::vector<StorageId>& weights = visits.back().weights;
      weights.push_back(id);
      storages.make_room(offloader->missing_bytes(weights), weights);
      offloader->borrow(weights);
    }
    if (entry->cell->readers > 0) storages.take_digest(*entry, 0);
    return;
  }
  const WatchPtr watch = entry->cell->watch;
  storages.split(*entry);
  entry->cell->watch = watch;
  entry->is_changing |= is_lasting;
}

void Tape::note_write(StorageId id) {
  const EntryPtr entry = storages.find(id);
  if (entry && !storages.has_changed_unseen(*entry)) storages.split(*entry);
}

void Tape::cross_border() {
  storages.advance();
  storages.pin_all();
  ++segment;
}

void Tape::visit(Visit visit, Bytes peak_bytes) {
  Offloader& offloader = *storages.offloader;
  const std::vector<StorageId>& weights = visits.emplace_back(std::move(visit)).weights;
  // Only cells that the user's code has dropped may move, so nothing writes to one in transit.
  const auto find_kept = [this](std::int64_t number) {
    CellPtr cell = 0 <= number && number < std::ssize(cells_) ? cells_[number].lock() : nullptr;
    return cell && cell->producer && cell->ledger ? cell : nullptr;
  };
  offloader.give_back(weights);
  offloader.reach_call(std::ssize(visits) - 1, find_kept,
                       [&] { return storages.free_bytes() - peak_bytes; });
  storages.make_room(peak_bytes + offloader.missing_bytes(weights), weights);
  offloader.borrow(weights);
}

void Tape::abandon() {
  is_abandoned = true;
  storages.evict();
}

void Tape::index(const CellPtr& cell) {
  if (!calls.is_lost()) put_at(cells_, cell->number - origin_.cell, cell);
}

void Tape::index(const CallPtr& call) {
  if (!calls.is_lost()) put_at(calls_, call->number - origin_.call, call);
}

std::vector<Experience::Leftover> Tape::leftovers() const {
  std::vector<Experience::Leftover> found;
  for (const EntryPtr& entry : storages.entries()) {
    const Bytes bytes = entry->is_made ? entry->cell->bytes : entry->outside_bytes;
    if (!entry->is_weight)
      found.push_back({entry->id, entry->storage, bytes, entry->cell->bytes, entry->is_made});
  }
  return found;
}

bool Tape::may_reach_earlier_steps() const {
  return std::ranges::any_of(passes(), [&](const PassPtr& pass) {
    return pass->step != step_ && std::ranges::any_of(pass->saved, std::identity{});
  });
}

Bytes Tape::highest_level() const {
  Bytes highest = experience->graphless_peak;
  for (const PassPtr& pass : passes()) {
    if (pass->step != step_) continue;
    for (const Level& level : pass->levels) highest = std::max(highest, level.bytes);
  }
  return highest;
}

Holdings Tape::holdings() const {
  Holdings held{.outside = storages.outside_bytes(),
                .pinned = storages.pinned.bytes(),
                .kept = storages.kept.bytes()};
  const Residents& residents = storages.residents;
  for (const EntryPtr& entry : storages.entries()) {
    if (!entry->is_weight) held.batch += entry->outside_bytes;
    const bool is_resident =
        residents.weights.contains(entry->id) || residents.buffers.contains(entry->id);
    if (entry->is_made && !is_resident) held.outputs += storages.block_of(*entry->cell);
  }
  return held;
}

Bytes Tape::count_earlier_steps() {
  constexpr Bytes negligible = 4 << 10;  // a few losses, which the bookkeeping has room for
  std::unordered_map<StorageId, Bytes> counted;
  Bytes bytes = 0;
  for (const Experience::Leftover& each : experience->earlier) {
    if (!each.storage->is_alive()) continue;
    // The steps' batches may be parts of one tensor.
    const EntryPtr entry = storages.find(each.id);
    const Bytes own = entry ? entry->counted_bytes() : 0;
    Bytes& part = counted.try_emplace(each.id, own).first->second;
    const Bytes more = std::clamp<Bytes>(each.whole_bytes - part, 0, each.bytes);
    part += more;
    bytes += more;
  }
  // The figure rises by at least a quarter at a time, since each rise needs a new plan.
  Bytes& most = experience->earlier_bytes;
  if (is_recording_ && bytes > most + negligible) most = std::max(bytes, most + most / 4);
  return most;
}

void Tape::leave(const Tensor& tensor) {
  const Bytes bytes = tensor.storage_bytes();
  experience->earlier.push_back({tensor.storage, tensor.follow(), bytes, bytes, true});
}

void Tape::close(std::int64_t surroundings) {
  storages.settle();
  if (storages.offloader) storages.offloader->give_back();
  Key in_hand = 0;
  for (const EntryPtr& entry : storages.made()) {
    Cell& cell = *entry->cell;
    if (!cell.buffer) cell.buffer = entry->storage->hold();
    if (entry->is_needed()) in_hand += mix(cell.number - origin_.cell, cell.producer != nullptr);
  }
  const Holdings held = holdings();
  ending_ = {static_cast<Key>(surroundings),
             mix(in_hand, calls.key()),
             {held.outside, held.batch, held.outputs, held.pinned, highest_level()}};
}

std::optional<Script> Tape::bind(const std::shared_ptr<const Program>& program) const {
  Script script{.program = program};
  const bool is_whole = look_up(cells_, program->cells, script.cells) &&
                        look_up(calls_, program->calls, script.calls);
  // A cell that has been pinned since it was made must not be freed.
  const auto is_loose = [](const CellPtr& cell) { return cell->producer != nullptr; };
  if (!is_whole || !std::ranges::all_of(script.cells, is_loose)) return std::nullopt;
  return script;
}

RoutePtr Tape::resume() {
  Follower& follower = is_recording_ ? calls : outline;
  if (reads_history && may_reach_earlier_steps()) return nullptr;
  std::vector<RoutePtr> routes = follower.completed();
  std::ranges::stable_sort(routes, {},
                           [](const auto& each) { return each->situation.batch_bytes; });
  RoutePtr best;
  std::optional<Script> script;
  for (const RoutePtr& route : routes) {
    if (!route->program || route->ending.surroundings != ending_.surroundings) continue;
    if (!is_recording_) {  // an unrecorded step's levels are other code's memory
      if (route->plan.peak_bytes + highest_level() > route->plan.budget_bytes) continue;
      best = route;
      break;
    }
    if (route->ending.holdings != ending_.holdings ||
        !is_within(ending_.sizes, route->ending.sizes)) {
      continue;
    }
    std::optional<Script> bound = bind(route->program);
    // FSDP has freed its gathered weights, so a sharded model cannot run forward again.
    if (!bound || (!bound->is_ready() && (best || storages.residents.is_sharded))) continue;
    best = route;
    script = std::move(bound);
    if (script->is_ready()) break;
  }
  if (!best) return nullptr;
  experience->routes.note_use(best);
  if (!has_gap_) experience->routes.note_fitted(situation_);
  if (script) {
    check_inputs(script->calls);
    prepare_backward(std::move(*script));
  }
  return best;
}

Plan Tape::with_host_time(const Schedule& schedule, double tick) const {
  Plan plan = schedule.plan;
  const bool is_followed = schedule.keeps_all && has_headroom(plan) && !hazards.has_sizes_from_data;
  const double extra =
      tick * (is_followed ? activity.following_ticks() : activity.recording_ticks());
  if (plan.cost > 0) plan.overhead += extra * (1 + plan.overhead) / plan.cost;
  plan.cost += extra;
  return plan;
}

void Tape::learn(const Schedule& schedule, const Lesson& lesson) {
  if (has_gap_) return;
  const Script& script = schedule.script;
  auto marks = std::make_shared<Marks>();
  for (const auto* positions : {&script.program->kept, &script.program->carried}) {
    for (const std::size_t at : *positions) {
      if (script.cells[at]->number >= first_keepable_) marks->insert(script.cells[at]->mark);
    }
  }
  const bool is_reusable =
      lesson.is_reusable && !calls.is_lost() && !(reads_history && may_reach_earlier_steps());
  ending_.surroundings = lesson.surroundings;
  experience->routes.add(std::make_shared<Route>(
      Route{situation_,
            calls.trail(),
            outline.trail(),
            ending_,
            is_reusable ? script.program : nullptr,
            marks,
            schedule.keeps_all,
            with_host_time(schedule, lesson.tick),
            schedule.graph,
            script.program->moves,
            {hazards.has_erratic_call || lesson.has_erratic_node, hazards.has_sizes_from_data},
            !lesson.has_erratic_node}));
  experience->routes.note_fitted(situation_);
}

std::map<Key, Cost> Tape::measured_costs() const {
  std::map<Key, Cost> costs;
  for (const Trail::Step& step : calls.trail().steps) {
    if (const Cost* cost = experience->costs.find(step.cost_key)) costs[step.cost_key] = *cost;
  }
  return costs;
}

void Tape::begin_backward() {
  experience->leftovers = leftovers();
  std::ranges::copy(experience->leftovers, std::back_inserter(experience->earlier));
  if (replay) replay->begin(storages.kept.take_all());
}

void Tape::end_backward() {
  experience->graphless_peak = 0;
  calls.add_key(ending_.surroundings);
  outline.add_key(ending_.surroundings);
  if (std::optional<Replay> ended = std::exchange(replay, std::nullopt)) {
    if (ended->program().carried.empty()) first_keepable_ = storages.cell_count;
    for (const CellPtr& cell : ended->end()) storages.kept.add(cell, storages.block_of(*cell));
  }
  if (saved().empty()) storages.evict();
  for (const EntryPtr& entry : storages.made()) storages.loosen(*entry);
  storages.is_resting = true;
}

void Tape::check_usable() const {
  if (is_abandoned) {
    throw Unsupported(
        "this backward belongs to a forward pass that was interrupted or refused: run forward "
        "again");
  }
}

BufferPtr Tape::unpack(const Saved& saved) {
  const CellPtr& cell = saved.entry->cell;
  watch_heap(cell->bytes);  // the node is about to make a gradient of about this size
  if (BufferPtr copy = replay ? replay->lend(saved, *cell) : nullptr) return copy;
  if (cell->buffer) return cell->buffer;
  if (BufferPtr alive = saved.entry->storage->hold()) return alive;
  // Code other than backward is reading the tensor, which no plan foresees.
  return remake({&cell, 1}, storages.offloader.get()).front();
}

}  // namespace remate::tape
