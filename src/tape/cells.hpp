// The tape's graph, in terms of storages.
//
// References point backwards only, so whatever autograd no longer needs is freed at once:
//
//   autograd's node -> Saved -> Cell -> the Call that made it -> the Cells that it read
#pragma once

#include <functional>
#include <string>
#include <unordered_set>

#include "remate/errors.hpp"
#include "tape/framework.hpp"

namespace remate::tape {

// The user's code did something after which backward cannot be run as planned.
class Unsupported : public Error {
 public:
  using Error::Error;
};

class Offloader;
struct Call;
struct Cell;
using CallPtr = std::shared_ptr<Call>;
using CellPtr = std::shared_ptr<Cell>;

// Sums the bytes of a set of cells without keeping them alive. A cell is in one ledger at most.
class Ledger {
 public:
  void add(const CellPtr& cell, Bytes size);
  static void remove(Cell& cell);
  std::vector<CellPtr> take_all();
  Bytes bytes() const { return *total_; }

 private:
  std::vector<std::weak_ptr<Cell>> cells_;
  std::size_t sweep_at_ = 0;
  std::shared_ptr<Bytes> total_ = std::make_shared<Bytes>(0);
};

// A cell is the contents of a storage from one write to the next. It is *pinned* if no call can
// make it again, so the tape must hold its memory. It is *kept* if the tape holds its memory only
// to save a repeat. It is *in hand* while the user's code has a tensor on it.
struct Cell {
  Cell() = default;
  Cell(const Cell&) = delete;
  Cell& operator=(const Cell&) = delete;
  ~Cell();

  // Whether the data is there. Having a buffer is not enough, as FSDP empties gathered weights.
  bool is_at_hand() const { return buffer && buffer->size() >= bytes; }
  bool is_intact() const { return buffer && !(watch && watch->has_changed()); }

  std::int64_t number = 0;
  Bytes bytes = 0;
  BufferPtr buffer;             // null while the tape does not hold it
  CallPtr producer;             // null if the cell is pinned
  Key mark = 0;                 // names the cell in any step with the same ops so far
  std::int64_t retired_at = 0;  // the tape's clock when the user's code first let go of it
  WatchPtr watch;
  int readers = 0;             // how many repeatable calls read the cell
  bool is_fixed = false;       // a weight, or made of weights alone, so no batch changes it
  StorageId weight = nullptr;  // set if the cell is a weight's current contents
  std::shared_ptr<Bytes> ledger;
  Bytes ledger_bytes = 0;
};

// The facts about an op that hold whatever its arguments.
struct Operation {
  std::string kind;
  Key key = 0;
  bool is_trusted = false;  // if not, the op may do anything, so it is never repeated
  bool is_filler = false;   // the op reads only its input's layout, as zeros_like does
  bool only_allocates = false;
  bool picks = false;        // the op reads only a few elements of its first input
  bool reads_value = false;  // the op hands an element to the user's code
  bool has_dynamic_shape = false;
  bool has_erratic_workspace = false;
  bool is_collective = false;
};

struct Layer {
  std::string name;
  Key key = key_of(name);
};

struct Cost {
  double seconds = 0;
  Bytes peak_bytes = 0;  // outputs included
  Bytes workspace = 0;
};

// A recorded call of an op that is safe to repeat. Other calls get no Call, and pin their outputs.
struct Call {
  struct Write {
    std::size_t input = 0;
    std::weak_ptr<Cell> result;
  };

  explicit Call(std::vector<CellPtr> read);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  // The cells that this call made or wrote, except those that have since died or been pinned.
  std::vector<CellPtr> made() const;

  std::int64_t number = 0;
  const Operation* operation = nullptr;
  std::shared_ptr<const Layer> layer;
  int segment = 0;  // how many borders of sharded modules came before it
  std::unique_ptr<Kernel> kernel;
  std::vector<CellPtr> inputs;
  std::vector<std::weak_ptr<Cell>> outputs;
  std::vector<Write> writes;
  Bytes made_bytes = 0;  // what a repeat makes, whether or not anything still needs it
  Cost cost;
};

using CellTest = std::function<bool(const Cell&)>;

// Returns, in order, the calls needed to make `cells` from pinned cells and those that `is_given`.
std::vector<CallPtr> calls_behind(std::span<const CellPtr> cells, const CellTest& is_given);

// Throws Unsupported if a pinned input of one of the calls has been changed or lost.
void check_inputs(std::span<const CallPtr> calls);

// Repeats the call, and gives a buffer to each of its cells that has none. An in-place op works on
// a copy of its input unless `is_dying` says that nothing else needs the input.
void repeat(const Call& call, const CellTest& is_dying);

// Recomputes the cells without a plan, and returns their buffers. The tape holds no more afterwards
// than it did before.
std::vector<BufferPtr> remake(std::span<const CellPtr> cells, Offloader* offloader);

// The peak memory of `remake` in the worst case, when the tape holds only the pinned cells.
Bytes peak_of_remaking(const CellPtr& cell);

}  // namespace remate::tape
