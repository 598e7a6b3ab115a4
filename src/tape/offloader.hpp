// Moves weights, optimizer state and kept cells out and back while a step runs.
//
// A storage that is *away* (offloaded) can still be read and written, only slowly. So a step's
// results never depend on the moves, and a step that leaves its plan just fetches each weight for
// the call that needs it.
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

// The front end's way to transfer a group of storages that move together. Each method may be called
// twice, and a `finish` may come without its `begin`.
class Mover : public Interface {
 public:
  virtual void begin_store() = 0;
  virtual void finish_store() = 0;
  virtual void begin_load() = 0;
  virtual void finish_load() = 0;
  // Brings the storages back into ordinary memory for good.
  virtual void restore() = 0;
};

// The weights and optimizer state that may be offloaded, and the updates that need them.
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
  std::vector<std::int64_t> updates;  // the position of each update
};
using MoveScriptPtr = std::shared_ptr<const MoveScript>;

// Tracks where a mover's storages are. Each of store, free, load and await may be skipped or asked
// for twice.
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
  // Stores the storages again if they should be away, since using them may have brought data back.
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
  // Finds a cell by its number, or returns null if the cell may not move now.
  using FindCell = std::function<CellPtr(std::int64_t number)>;
  using Room = std::function<Bytes()>;

  explicit Offloader(MoverFor mover_for) : mover_for_(std::move(mover_for)) {}
  Offloader(const Offloader&) = delete;
  Offloader& operator=(const Offloader&) = delete;

  // Takes a mover for each resident, and moves them all out.
  void set_residents(std::shared_ptr<const Movables> movables,
                     std::vector<std::unique_ptr<Mover>> movers);
  const std::shared_ptr<const Movables>& movables() const { return movables_; }
  // The bytes of the residents that are in memory, less those of the cells that are away.
  Bytes balance() const { return resident_bytes_ - *away_total_; }

  // Puts the residents and `cells` where the script has them at `position`, and goes on from there.
  // With no script, or one made for other residents, all residents are moved out.
  void follow(MoveScriptPtr script, std::int64_t position, const FindCell& find_cell = {},
              std::span<const CellPtr> cells = {}, const Room& room = {});
  // Marks the residents that the script moves, so that they are not restored between its moves.
  void expect(const MoveScript& script);
  // Makes the moves up to and at that position. Given `room`, only loads that fit in it are begun.
  void reach(std::int64_t position, const FindCell& find_cell = {}, const Room& room = {});
  // Like `reach`, for the position of forward's call number `call`.
  void reach_call(std::int64_t call, const FindCell& find_cell, const Room& room);
  void begin_update(std::size_t update);
  void end_update(std::size_t update);
  // Finishes the residents' transfers before the user's code, which may write to them, goes on.
  void settle();

  // Loads weights for a use outside the script. The next `give_back` moves them out again.
  void borrow(std::span<const StorageId> weights);
  void give_back(std::span<const StorageId> but = {});
  Bytes missing_bytes(std::span<const StorageId> weights) const;
  // Moves residents other than `but` out until `bytes` are freed. Returns the bytes freed.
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
