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

// The bytes of a set of cells, which it does not keep alive.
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

// A storage from one write to the next.
struct Cell {
  Cell() = default;
  Cell(const Cell&) = delete;
  Cell& operator=(const Cell&) = delete;
  ~Cell();

  // FSDP empties the storage of a weight that it has gathered.
  bool is_at_hand() const { return buffer && buffer->size() >= bytes; }
  bool is_intact() const { return buffer && !(watch && watch->has_changed()); }

  std::int64_t number = 0;
  Bytes bytes = 0;
  BufferPtr buffer;             // null while the tape does not hold it
  CallPtr producer;             // null if it cannot be made again, so it is pinned
  Key mark = 0;                 // the same in another step that has made the same calls so far
  std::int64_t retired_at = 0;  // the tape's clock when the user's code first let go of it
  WatchPtr watch;
  int readers = 0;        // calls that may be repeated
  bool is_fixed = false;  // it is a weight, or is made of weights alone, so no batch changes it
  StorageId weight = nullptr;  // if it is what a weight's storage holds now
  std::shared_ptr<Bytes> ledger;
  Bytes ledger_bytes = 0;
};

// What an op is, whatever its arguments.
struct Operation {
  std::string kind;
  Key key = 0;
  bool is_trusted = false;  // another library's op may do anything, so it runs once
  bool is_filler = false;   // it reads only its input's layout
  bool only_allocates = false;
  bool picks = false;  // a few elements of its first input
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

// A call that may be repeated.
struct Call {
  struct Write {
    std::size_t input = 0;
    std::weak_ptr<Cell> result;
  };

  explicit Call(std::vector<CellPtr> read);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  // Those that are still alive, and have not been pinned since.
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

// In order, the calls that make these cells from pinned and given ones.
std::vector<CallPtr> calls_behind(std::span<const CellPtr> cells, const CellTest& is_given);

// Throws Unsupported if one of them could no longer be repeated.
void check_inputs(std::span<const CallPtr> calls);

// Repeats the call, and gives each cell that it made a buffer unless it has one. It writes over an
// input only if that is dying.
void repeat(const Call& call, const CellTest& is_dying);

// Makes buffers for the cells from what the tape holds, without a plan, and leaves it no more.
std::vector<BufferPtr> remake(std::span<const CellPtr> cells, Offloader* offloader);

// The most that `remake` takes, which is when the tape holds only the pinned cells.
Bytes peak_of_remaking(const CellPtr& cell);

}  // namespace remate::tape
