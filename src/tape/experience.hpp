// What a model's earlier steps have taught.
#pragma once

#include "tape/paths.hpp"

namespace remate::tape {

// The room to make for an erratic call that has not been measured, since no guess holds for it.
inline constexpr Bytes all_possible_room = Bytes{1} << 56;

// The measured time and memory of calls, keyed by a hash of all that they depend on.
class Costs {
 public:
  const Cost* find(Key key) const;
  void add(Key key, const Cost& cost);
  // Notes an op's workspace per byte touched, from which `guess_peak` sizes its unmeasured calls.
  void note_workspace(const Operation& operation, Bytes workspace, Bytes touched_bytes);
  Bytes guess_peak(const Operation& operation, Bytes input_bytes, Bytes output_bytes) const;
  std::size_t size() const { return known_.size(); }

 private:
  std::unordered_map<Key, Cost> known_;
  std::unordered_map<Key, double> workspace_shares_;
};

struct Experience {
  // A batch or output of a finished step, which takes memory for as long as the loop holds it.
  struct Leftover {
    StorageId id = nullptr;
    std::shared_ptr<const Storage> storage;
    Bytes bytes = 0;
    Bytes whole_bytes = 0;  // the size of its whole storage
    bool is_made = false;
  };

  // Whether to check a call for writes and draws that its op does not declare. A site is the nth
  // call within one layer. It is checked when first met, and always once it is suspect.
  bool needs_check(Key site);

  std::unordered_set<Key> met_sites;
  std::unordered_set<Key> suspect_sites;         // sites whose tensors have changed unseen
  std::unordered_set<Key> untrusted_operations;  // ops that did more than they declare
  Costs costs;
  Routes routes;
  std::shared_ptr<Offloader> offloader;
  std::vector<Leftover> leftovers;  // the latest batch and outputs, which the loop may still hold
  std::vector<Leftover> earlier;    // leftovers of the steps whose gradients this one adds to
  Bytes earlier_bytes = 0;          // at least the most of `earlier` alive at any backward
  Bytes most_weight_bytes = 0;      // the most bytes of movable weights that one call has read
  Bytes graphless_peak = 0;         // peak of the passes that left no graph, as a frozen encoder's
};

}  // namespace remate::tape
