#include "tape/storages.hpp"

#include <algorithm>
#include <utility>

namespace remate::tape {

bool Allowance::has(Key mark) const {
  return std::ranges::any_of(marks, [mark](const auto& each) { return each->contains(mark); });
}

std::vector<EntryPtr> Storages::entries() const {
  std::vector<EntryPtr> all;
  all.reserve(entries_.size());
  for (const auto& [id, entry] : entries_) all.push_back(entry);
  return all;
}

CellPtr Storages::new_cell(Bytes bytes, BufferPtr buffer, Key mark) {
  auto cell = std::make_shared<Cell>();
  cell->number = cell_count++;
  cell->bytes = bytes;
  cell->buffer = std::move(buffer);
  cell->mark = mark;
  return cell;
}

EntryPtr Storages::new_entry(const Tensor& tensor, Key mark) {
  auto entry = std::make_shared<Entry>();
  entry->id = tensor.storage;
  entry->storage = tensor.follow();
  entry->cell = new_cell(tensor.storage_bytes(), tensor.hold(), mark);
  return entries_[tensor.storage] = entry;
}

EntryPtr Storages::find(StorageId id) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) return nullptr;
  EntryPtr entry = found->second;
  if (entry->storage->is_alive()) return entry;
  retire(entry);
  return nullptr;
}

EntryPtr Storages::meet(const Tensor& tensor, const PassPtr& reader) {
  EntryPtr entry = find(tensor.storage);
  if (!entry) {
    entry = new_entry(tensor, 0);
    const bool is_ours =
        residents.weights.contains(entry->id) || (tensor.is_parameter && residents.is_sharded);
    entry->is_weight = is_ours || tensor.is_parameter;
    entry->is_buffer = residents.buffers.contains(entry->id);
    entry->counts_parts = !is_ours && !entry->is_buffer;
    entry->cell->is_fixed = entry->is_weight || entry->is_buffer;
    if (entry->is_weight) entry->cell->weight = entry->id;
  } else if (tensor.is_parameter && entry->is_made) {  // a lazy module has just made its weight
    pin(*entry);
    disown(entry);
    entry->is_made = false;
    entry->is_weight = true;
    entry->digest.reset();
  }
  if (!entry->is_made && !entry->cell->buffer) entry->cell->buffer = tensor.hold();
  if (!entry->is_made && !entry->cell->watch) entry->cell->watch = tensor.watch(entry->is_weight);
  if (entry->counts_parts) {
    Key part = tensor.place.offset;
    for (const std::int64_t size : tensor.place.shape) part = mix(part, size);
    const bool is_new =
        entry->parts.insert_or_assign(part, Entry::Part{tensor.bytes, reader}).second;
    if (is_new) count_parts(*entry);
  }
  return entry;
}

void Storages::notice(const Tensor& tensor, const PassPtr& reader) {
  if (tensor.is_parameter || find(tensor.storage)) return;
  Cell& cell = *meet(tensor, reader)->cell;
  cell.buffer.reset();
  cell.watch.reset();
}

void Storages::count_parts(Entry& entry) {
  Bytes size = 0;
  for (const auto& [key, part] : entry.parts) size += part.bytes;
  size = std::min(size, entry.cell->bytes);
  outside_bytes_ += size - std::exchange(entry.outside_bytes, size);
}

EntryPtr Storages::add(const Tensor& tensor, const PassPtr& maker, Key mark) {
  EntryPtr entry = new_entry(tensor, mark);
  entry->is_made = true;
  entry->maker = maker;
  made_.push_back(entry);
  live_bytes_ += block_of(*entry->cell);
  return entry;
}

void Storages::revive(const EntryPtr& entry, const Tensor& tensor) {
  find(tensor.storage);  // a dead storage may have had its id
  Ledger::remove(*entry->cell);
  entry->id = tensor.storage;
  entry->storage = tensor.follow();
  entry->cell->buffer = tensor.hold();
  entry->is_blank = false;
  entry->digest.reset();
  entries_[entry->id] = entry;
  outside_bytes_ += entry->outside_bytes;
  if (!entry->is_made) return;
  made_.push_back(entry);
  live_bytes_ += block_of(*entry->cell);
  loosen(*entry);
}

void Storages::pin(Entry& entry) {
  if (!entry.cell->buffer) entry.cell->buffer = entry.storage->hold();
  if (entry.cell->buffer) entry.cell->producer.reset();
}

void Storages::pin_all() {
  for (const EntryPtr& entry : made_) pin(*entry);
}

bool Storages::note_growth(Entry& entry) {
  const Bytes block = block_of(*entry.cell);
  const Bytes before = std::exchange(entry.cell->bytes, entry.cell->buffer->size());
  if (entry.is_made) live_bytes_ += block_of(*entry.cell) - block;
  return entry.cell->bytes != before;
}

bool Storages::wants(const Entry& entry) const {
  return allowance.has(entry.cell->mark) || (allowance.keeps_all && !entry.saved.empty());
}

void Storages::loosen(Entry& entry) const {
  Cell& cell = *entry.cell;
  if (!cell.producer) return;
  if (!entry.is_blank && !entry.digest && !wants(entry)) {
    cell.buffer.reset();
  } else if (!cell.buffer) {
    cell.buffer = entry.storage->hold();
  }
}

void Storages::evict() {
  for (const CellPtr& cell : kept.take_all()) cell->buffer.reset();
  allowance = {};
}

void Storages::make_room(Bytes size, std::span<const StorageId> weights) {
  if (offloader && size > free_bytes()) offloader->shed(size - free_bytes(), weights);
  if (size > free_bytes()) evict();
}

CellPtr Storages::split(Entry& entry, Key mark, bool has_changed) {
  for (Saved* saved : std::vector(entry.saved)) saved->arm();
  CellPtr old = entry.cell;
  const BufferPtr buffer = entry.storage->hold();
  const bool is_pinned = !old->producer;
  // An old graph may linger past the update, and copying every weight for it would cost too much.
  const bool may_copy = !has_changed && !(entry.is_weight && is_resting);
  bool needs_copy = is_pinned ? old->readers > 0 : allowance.has(old->mark);
  if (needs_copy && may_copy) {
    make_room(old->bytes);
    needs_copy = is_pinned || allowance.has(old->mark);
  }
  old->buffer = needs_copy && may_copy ? buffer->clone() : nullptr;
  old->watch.reset();
  entry.cell = new_cell(old->bytes, buffer, mark);
  entry.cell->is_fixed = entry.is_weight || entry.is_buffer;
  entry.cell->weight = std::exchange(old->weight, nullptr);
  entry.is_blank = false;
  entry.digest.reset();
  entry.is_changing |= is_pinned && old->buffer;
  put_aside(old, block_of(*old));
  // Live cells may have been made from the contents that are now lost, so none can be remade.
  if (is_pinned && needs_copy && !may_copy) pin_all();
  return old;
}

void Storages::put_aside(const CellPtr& cell, Bytes size) {
  if (cell->retired_at == 0) cell->retired_at = clock_;
  if (cell->buffer) (cell->producer ? kept : pinned).add(cell, size);
}

void Storages::take_digest(Entry& entry, Key site) {
  if (!entry.cell->buffer) entry.cell->buffer = entry.storage->hold();
  if (!entry.digest) entry.digest = {entry.cell->buffer->digest(), site};
}

bool Storages::has_changed_unseen(Entry& entry) {
  if (!entry.cell->watch && !entry.digest) return false;
  const BufferPtr buffer = entry.cell->buffer ? entry.cell->buffer : entry.storage->hold();
  if (!buffer) return false;
  bool has_changed = entry.cell->watch && entry.cell->watch->has_changed();
  if (!has_changed && entry.digest && entry.digest->value != buffer->digest()) {
    has_changed = true;
    suspect_sites_->insert(entry.digest->site);
  }
  if (offloader && entry.digest) offloader->sweep(entry.cell->weight);
  if (has_changed) split(entry, 0, true);
  return has_changed;
}

void Storages::retire(const EntryPtr& entry) {
  if (entry->cell->buffer) {
    const bool is_saved = !entry->saved.empty();
    if (is_saved || (entry->cell->readers > 0 && !entry->cell->producer))
      has_changed_unseen(*entry);
    if (entry->is_blank && is_saved) pin(*entry);
    if (entry->cell->producer && !wants(*entry)) entry->cell->buffer.reset();
  }
  remove(entry);
  entry->cell->watch.reset();
  put_aside(entry->cell, entry->is_made ? block_of(*entry->cell) : entry->outside_bytes);
}

void Storages::disown(const EntryPtr& entry) {
  if (std::erase(made_, entry) > 0) live_bytes_ -= block_of(*entry->cell);
}

void Storages::remove(const EntryPtr& entry) {
  entries_.erase(entry->id);
  outside_bytes_ -= entry->outside_bytes;
  if (entry->is_made) disown(entry);
}

void Storages::advance() {
  ++clock_;
  for (std::size_t at = made_.size(); at-- > 0;) {
    if (made_[at]->is_unused()) retire(EntryPtr(made_[at]));
  }
}

void Storages::settle() {
  advance();
  for (const EntryPtr& entry : entries()) {
    if (!entry->is_weight && entry->is_unused()) {
      retire(entry);
    } else {
      has_changed_unseen(*entry);
    }
  }
}

void Storages::forget_past() {
  advance();
  for (const EntryPtr& entry : entries()) {
    const PassPtr maker = entry->maker.lock();
    if (entry->is_made && maker && !maker->is_finished) continue;
    if (!entry->is_needed()) {
      remove(entry);
    } else if (entry->is_unused()) {
      retire(entry);
    } else if (entry->is_made && !maker) {
      pin(*entry);
    } else if (entry->counts_parts) {
      std::erase_if(entry->parts, [](const auto& part) { return part.second.reader.expired(); });
      count_parts(*entry);
    }
  }
}

}  // namespace remate::tape
