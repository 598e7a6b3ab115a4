// What a model's earlier steps have taught.
#pragma once

#include "tape/paths.hpp"

namespace remate::tape {

// The time and memory of calls, by a key of all that they depend on.
class Costs {
 public:
  const Cost* find(Key key) const;
  void add(Key key, const Cost& cost);
  // So that the workspace of the operation's next new call can be guessed.
  void note_workspace(const Operation& operation, Bytes workspace, Bytes touched_bytes);
  Bytes guess_peak(const Operation& operation, Bytes input_bytes, Bytes output_bytes) const;
  std::size_t size() const { return known_.size(); }

 private:
  std::unordered_map<Key, Cost> known_;
  std::unordered_map<Key, double> workspace_shares_;
};

struct Experience {
  struct Leftover {
    StorageId id = nullptr;
    std::shared_ptr<const Storage> storage;
    Bytes bytes = 0;
    Bytes whole_bytes = 0;  // of its storage
    bool is_made = false;
  };

  // Whether to look for effects that the op does not declare. A site is one call in one layer.
  bool needs_check(Key site);

  std::unordered_set<Key> met_sites;
  std::unordered_set<Key> suspect_sites;         // their tensors have changed unseen
  std::unordered_set<Key> untrusted_operations;  // they did more than they declare
  Costs costs;
  Routes routes;
  std::shared_ptr<Offloader> offloader;
  std::vector<Leftover> leftovers;  // the latest batch and outputs, which the loop may still hold
  std::vector<Leftover> earlier;    // those of the steps whose gradients this one adds to
  Bytes earlier_bytes = 0;          // no less than has ever been left of them at a backward
  Bytes most_weight_bytes = 0;      // that one call has read
  Bytes graphless_peak = 0;         // of the passes that left no graph, as a frozen encoder's does
};

}  // namespace remate::tape
