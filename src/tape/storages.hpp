// Follows the storages that the user's code can reach, and holds those that the plan will keep.
#pragma once

#include <optional>
#include <unordered_map>

#include "capture/records.hpp"
#include "tape/offloader.hpp"
#include "tape/pass.hpp"

namespace remate::tape {

using Marks = std::unordered_set<Key>;

// What a step may hold before it has a plan of its own.
struct Allowance {
  bool has(Key mark) const;

  Bytes room = 0;
  std::vector<std::shared_ptr<const Marks>> marks;  // of the cells that earlier plans kept
  bool keeps_all = false;                           // those plans recompute nothing
};

// The storages that are counted elsewhere.
struct Residents {
  std::unordered_set<StorageId> weights;
  std::unordered_set<StorageId> buffers;
  bool is_sharded = false;  // FSDP's gathered weights are counted elsewhere too
};

// A storage, through all its writes.
struct Entry {
  struct Part {
    Bytes bytes = 0;
    std::weak_ptr<Pass> reader;
  };
  struct Digest {
    Key value = 0;
    Key site = 0;  // at which it was taken
  };

  bool is_unused() const {
    return cell->buffer ? !cell->buffer->is_shared() : !storage->is_alive();
  }
  Bytes counted_bytes() const { return counts_parts ? outside_bytes : cell->bytes; }
  bool is_needed() const { return !saved.empty() || cell->readers > 0; }

  StorageId id = nullptr;
  std::shared_ptr<const Storage> storage;
  CellPtr cell;
  bool is_made = false;  // on the tape, by `maker`
  std::weak_ptr<Pass> maker;
  std::optional<NodeNumber> function;  // the custom autograd function that made it
  std::vector<Saved*> saved;
  // Only the views of a batch count, since it may be cut from a much larger tensor.
  bool counts_parts = false;
  std::unordered_map<Key, Part> parts;
  Bytes outside_bytes = 0;
  bool is_weight = false;
  bool is_buffer = false;
  bool is_unrelated = false;  // other code made it during the step, and only its bytes count
  bool is_blank = false;      // it was allocated, and no write to it was seen
  // It may change again, and copying it each time would cost more than pinning its readers.
  bool is_changing = false;
  std::optional<Digest> digest;
};
using EntryPtr = std::shared_ptr<Entry>;

class Storages {
 public:
  // `suspect_sites` gains each site whose tensor changed unseen.
  explicit Storages(std::unordered_set<Key>& suspect_sites) : suspect_sites_(&suspect_sites) {}

  // What is held even if nothing is kept.
  Bytes level() const { return live_bytes_ + pinned.bytes(); }
  Bytes outside_bytes() const { return outside_bytes_; }
  // What can be allocated before the kept cells have to go.
  Bytes free_bytes() const {
    const Bytes moving = offloader ? offloader->balance() : 0;
    return allowance.room - level() - kept.bytes() - outside_bytes_ - moving;
  }
  Bytes block_of(const Cell& cell) const { return block_bytes(cell.bytes, rounding); }
  std::int64_t clock() const { return clock_; }
  std::vector<EntryPtr> entries() const;
  // Those that were made on the tape, and are still in the user's hands.
  const std::vector<EntryPtr>& made() const { return made_; }

  EntryPtr find(StorageId id);
  // Finds it, or takes it for one from outside.
  EntryPtr meet(const Tensor& tensor, const PassPtr& reader);
  // The same, but a new one may die, since no call will read it again.
  void notice(const Tensor& tensor, const PassPtr& reader);
  // Its cell is pinned until it gets a producer.
  EntryPtr add(const Tensor& tensor, const PassPtr& maker, Key mark);
  // The user's code had let go of it, and has it again as this tensor.
  void revive(const EntryPtr& entry, const Tensor& tensor);
  void pin(Entry& entry);
  void pin_all();
  // Lets it die with the user's last tensor, unless there is a reason to hold it.
  void loosen(Entry& entry) const;
  // Whether it was resized, as an `out=` argument may be.
  bool note_growth(Entry& entry);
  // Gives the storage to a new, pinned cell. The old one gets a copy if that is of use.
  CellPtr split(Entry& entry, Key mark = 0, bool has_changed = false);
  void take_digest(Entry& entry, Key site);
  // If it has, it is split.
  bool has_changed_unseen(Entry& entry);

  // Backward then starts by running forward again.
  void evict();
  // Offloaded residents go first, but for these weights.
  void make_room(Bytes size, std::span<const StorageId> weights = {});
  // Before each call.
  void advance();
  // Catches up with all that has happened out of sight.
  void settle();
  // Keeps nothing for the passes that are over, so that a long loop does not grow the tape.
  void forget_past();

  Allowance allowance;
  Residents residents;
  std::shared_ptr<Offloader> offloader;
  Rounding rounding = Rounding::none;
  Ledger kept, pinned;      // the cells that the user's code has let go of
  bool is_resting = false;  // a backward has ended, and no forward has begun since
  std::int64_t cell_count = 0;

 private:
  CellPtr new_cell(Bytes bytes, BufferPtr buffer, Key mark);
  EntryPtr new_entry(const Tensor& tensor, Key mark);
  bool wants(const Entry& entry) const;
  void count_parts(Entry& entry);
  void put_aside(const CellPtr& cell, Bytes size);
  void retire(const EntryPtr& entry);
  void remove(const EntryPtr& entry);
  void disown(const EntryPtr& entry);

  std::unordered_set<Key>* suspect_sites_;
  std::unordered_map<StorageId, EntryPtr> entries_;
  std::vector<EntryPtr> made_;
  std::int64_t clock_ = 0;
  Bytes live_bytes_ = 0;
  Bytes outside_bytes_ = 0;
};

}  // namespace remate::tape
