// Follows the storages that the user's code can reach, and holds those that the plan will keep.
#pragma once

#include <optional>
#include <unordered_map>

#include "capture/records.hpp"
#include "tape/offloader.hpp"
#include "tape/pass.hpp"

namespace remate::tape {

using Marks = std::unordered_set<Key>;

// What forward may keep, going by earlier plans, since a step has no plan until its backward.
struct Allowance {
  bool has(Key mark) const;

  Bytes room = 0;
  std::vector<std::shared_ptr<const Marks>> marks;  // name the cells that earlier plans kept
  bool keeps_all = false;                           // those plans recompute nothing
};

// The storages of weights and buffers, which count as resident and so not on the tape.
struct Residents {
  std::unordered_set<StorageId> weights;
  std::unordered_set<StorageId> buffers;
  bool is_sharded = false;  // if so, FSDP's gathered weights count as resident too
};

// An entry is the tape's record of one storage through all its writes. `cell` is the latest.
struct Entry {
  struct Part {
    Bytes bytes = 0;
    std::weak_ptr<Pass> reader;
  };
  // A hash of the storage's bytes, which reveals a write that bypassed the recorder.
  struct Digest {
    Key value = 0;
    Key site = 0;  // the site at which the hash was taken
  };

  bool is_unused() const {
    return cell->buffer ? !cell->buffer->is_shared() : !storage->is_alive();
  }
  Bytes counted_bytes() const { return counts_parts ? outside_bytes : cell->bytes; }
  bool is_needed() const { return !saved.empty() || cell->readers > 0; }

  StorageId id = nullptr;
  std::shared_ptr<const Storage> storage;
  CellPtr cell;
  bool is_made = false;  // a call of the pass `maker` made the storage
  std::weak_ptr<Pass> maker;
  std::optional<NodeNumber> function;  // the custom autograd function that made it
  std::vector<Saved*> saved;
  // A batch may be cut from a much larger tensor, so only the parts that were read count.
  bool counts_parts = false;
  std::unordered_map<Key, Part> parts;
  Bytes outside_bytes = 0;
  bool is_weight = false;
  bool is_buffer = false;
  bool is_unrelated = false;  // other code made it during the step, and only its bytes count
  bool is_blank = false;      // the storage was allocated, and no write to it was seen
  // The storage may change again. Calls that read it are not repeated, since pinning their outputs
  // costs less than a copy at each change.
  bool is_changing = false;
  std::optional<Digest> digest;
};
using EntryPtr = std::shared_ptr<Entry>;

class Storages {
 public:
  // `suspect_sites` gains each site whose tensor changed unseen.
  explicit Storages(std::unordered_set<Key>& suspect_sites) : suspect_sites_(&suspect_sites) {}

  // The level is the bytes in use without the kept cells: made storages in hand, and pinned cells.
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
  // The entries that were made on the tape and are still in the user's hands.
  const std::vector<EntryPtr>& made() const { return made_; }

  EntryPtr find(StorageId id);
  // Returns the tensor's entry. An unknown storage gets a new one, as made outside the tape.
  EntryPtr meet(const Tensor& tensor, const PassPtr& reader);
  // Like `meet`, but does not hold a new storage's memory, since no repeat will read it.
  void notice(const Tensor& tensor, const PassPtr& reader);
  // Adds a storage that a call has just made. Its cell is pinned until it gets a producer.
  EntryPtr add(const Tensor& tensor, const PassPtr& maker, Key mark);
  // Puts a retired entry back in the user's hands, with this tensor as its storage.
  void revive(const EntryPtr& entry, const Tensor& tensor);
  void pin(Entry& entry);
  void pin_all();
  // Lets the memory go with the user's last tensor, unless the cell is pinned, is to be kept, or
  // may have been written unseen.
  void loosen(Entry& entry) const;
  // Updates the cell's size, and returns whether it changed, as that of an `out=` argument may.
  bool note_growth(Entry& entry);
  // Starts a new, pinned cell for a write to the storage. Returns the old cell, which gets a copy
  // of the data if a repeat needs it or a plan keeps it. If `has_changed`, it is too late to copy.
  CellPtr split(Entry& entry, Key mark = 0, bool has_changed = false);
  void take_digest(Entry& entry, Key site);
  // Whether the storage was written behind the recorder's back. If so, this also splits the entry.
  bool has_changed_unseen(Entry& entry);

  // Drops all kept cells and keeps no more. Backward then starts by running forward again.
  void evict();
  // Makes `size` bytes free by offloading residents other than `weights`, and failing that evicts.
  void make_room(Bytes size, std::span<const StorageId> weights = {});
  // Ticks the clock before each call, and retires the made storages that the user's code dropped.
  void advance();
  // Checks every entry for a death or a write that the recorder did not see.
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
