// Moves weights, optimizer state and kept cells out and back while a step runs.
//
// What is away can still be read and written, only slowly. So a step's results never depend on the
// moves, and a step that leaves its plan just fetches each weight for the call that needs it.
#pragma once

#include <unordered_map>

#include "remate/plan.hpp"
#include "tape/cells.hpp"

namespace remate::tape {

// Smaller storages cost more to move than they save.
inline constexpr Bytes least_moved_bytes = 16 << 10;

inline bool is_movable(const Cell& cell) {
  return cell.bytes >= least_moved_bytes;
}

// A front end's hold on the storages that move together. Each call may be made twice, and a
// `finish` may come without its `begin`.
class Mover : public Interface {
 public:
  virtual void begin_store() = 0;
  virtual void finish_store() = 0;
  virtual void begin_load() = 0;
  virtual void finish_load() = 0;
  // Brings them back from where they are stored, for good.
  virtual void restore() = 0;
};

// What could leave the device between two steps.
struct Movables {
  struct Resident {
    std::string name;
    StorageId weight = nullptr;  // null for optimizer state
    Bytes bytes = 0;
  };
  // A part of the optimizer's step.
  struct Update {
    std::vector<std::size_t> residents;
    double seconds = 0;
    Bytes workspace = 0;
  };

  std::vector<Resident> residents;
  std::vector<Update> updates;
  Bandwidth bandwidth;
};

// A plan's moves, in terms that hold for every step on its path.
//
//   position   0 | 1 .. cut - 1       | cut | cut + 1 ..
//                | forward's calls    |     | repeats, autograd's nodes, updates
struct MoveScript {
  struct Action {
    enum class Kind : std::uint8_t { store, free, load, await };

    std::int64_t position = 0;
    Kind kind = Kind::store;
    bool is_cell = false;
    std::int64_t target = 0;  // a resident's position, or a cell's number from the step's origin
  };

  bool empty() const { return actions.empty() && away.empty(); }

  std::shared_ptr<const Movables> movables;
  std::vector<Action> actions;
  std::vector<std::size_t> away;  // the residents that are out at position 0
  std::int64_t cut = 0;
  std::vector<std::int64_t> updates;  // their positions
};
using MoveScriptPtr = std::shared_ptr<const MoveScript>;

// Where a mover's storages are. Each step of the way may be skipped or asked for twice.
class Offloaded {
 public:
  Offloaded(std::unique_ptr<Mover> mover, Bytes bytes, std::shared_ptr<Bytes> away_total);
  Offloaded(const Offloaded&) = delete;
  Offloaded& operator=(const Offloaded&) = delete;
  ~Offloaded();

  Bytes bytes() const { return bytes_; }
  bool is_away() const { return state_ == State::away; }
  void store();
  void free();
  void load();
  void await();
  // Ends the transfer that is under way.
  void settle();
  // Other code may have brought some of it back, by using it.
  void sweep();
  void restore();

 private:
  enum class State : std::uint8_t { restored, present, storing, away, loading };
  void set(State state);

  std::unique_ptr<Mover> mover_;
  Bytes bytes_;
  std::shared_ptr<Bytes> away_total_;
  State state_ = State::restored;
};

class Offloader {
 public:
  using MoverFor = std::function<std::unique_ptr<Mover>(const Buffer&)>;
  // Null if the cell may not move now.
  using FindCell = std::function<CellPtr(std::int64_t number)>;
  using Room = std::function<Bytes()>;

  explicit Offloader(MoverFor mover_for) : mover_for_(std::move(mover_for)) {}
  Offloader(const Offloader&) = delete;
  Offloader& operator=(const Offloader&) = delete;

  // Takes a mover for each resident, and moves them all out.
  void set_residents(std::shared_ptr<const Movables> movables,
                     std::vector<std::unique_ptr<Mover>> movers);
  const std::shared_ptr<const Movables>& movables() const { return movables_; }
  // Of the residents that are in, less the cells that are out.
  Bytes balance() const { return resident_bytes_ - *away_total_; }

  // Puts the residents and these cells where the script has them at that position, and goes on
  // from there. With no script, or one for other residents, they are all out.
  void follow(MoveScriptPtr script, std::int64_t position, const FindCell& find_cell = {},
              std::span<const CellPtr> cells = {}, const Room& room = {});
  // Its residents are not worth restoring between their moves.
  void expect(const MoveScript& script);
  // Makes the moves up to and at that position. Given `room`, only loads that fit in it are begun.
  void reach(std::int64_t position, const FindCell& find_cell = {}, const Room& room = {});
  // The same for one of forward's calls.
  void reach_call(std::int64_t call, const FindCell& find_cell, const Room& room);
  void begin_update(std::size_t update);
  void end_update(std::size_t update);
  // Before the user's code goes on, which may write to anything.
  void settle();

  // For a use outside the script. Those that were away go back at the next `give_back`.
  void borrow(std::span<const StorageId> weights);
  void give_back(std::span<const StorageId> but = {});
  Bytes missing_bytes(std::span<const StorageId> weights) const;
  // Moves residents out until it has freed so much. Returns what it has freed.
  Bytes shed(Bytes bytes, std::span<const StorageId> but = {});
  void sweep(StorageId weight);
  void sweep();

 private:
  struct Resident {
    std::unique_ptr<Offloaded> own;
    bool is_expected = false;  // some plan has moved it
  };

  std::vector<std::size_t> positions_of(std::span<const StorageId> weights) const;
  Offloaded& offloaded(Buffer& buffer);
  void borrow(std::size_t resident);

  MoverFor mover_for_;
  std::shared_ptr<const Movables> movables_;
  std::vector<Resident> residents_;
  std::unordered_map<StorageId, std::size_t> weights_;
  std::vector<std::size_t> borrowed_;
  Bytes resident_bytes_ = 0;
  std::shared_ptr<Bytes> away_total_ = std::make_shared<Bytes>(0);
  MoveScriptPtr script_;
  std::size_t next_ = 0;
  std::int64_t position_ = 0;
};

}  // namespace remate::tape
