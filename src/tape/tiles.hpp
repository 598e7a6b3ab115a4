// When a chain of row-wise calls runs a tile of rows at a time, and how finely.
//
// Forward runs before there is a plan, so this goes by the room that the budget leaves. The plan
// then chooses what to keep and what to repeat of the tiles.
#pragma once

#include <cstdint>
#include <optional>

#include "remate/graph.hpp"

namespace remate::tape {

class TileRule {
 public:
  // A budget of 0 is one that only a plan will tell. It then splits as finely as pays, for good.
  // The resident bytes include the gradients to come. The width is that of the rows between layers.
  void open_step(Bytes budget_bytes, Bytes resident_bytes, std::int64_t model_width);

  bool is_wide(std::int64_t width) const { return width >= 2 * model_width_; }
  // Whether a loss on these logits runs by tiles, in a pass that has made so much before them.
  // Once one has, later ones do, so that a shorter batch stays on the same path.
  bool splits_loss(Bytes logit_bytes, Bytes made_bytes);
  // For a chain that has this tensor in it, where sums may be reordered. 1 means whole.
  int count_tiles(std::int64_t rows, std::int64_t width, Bytes bytes, bool is_head) const;

 private:
  std::optional<bool> is_budget_known_;
  Bytes room_ = 0;
  std::int64_t model_width_ = 1;
  bool has_split_loss_ = false;
};

// Whether a head takes less in so many tiles than if its logits exist once. `loss_bytes` are theirs
// in the type of the loss, and `learning_bytes` those of its weights that get a gradient.
bool head_gains_by_tiles(int count, Bytes logit_bytes, Bytes loss_bytes, Bytes learning_bytes);

// Each tile starts as well aligned as the whole does, since a GPU's sums depend on that.
std::int64_t rows_in_a_loss_tile(std::int64_t rows, Bytes row_bytes, bool is_gpu);

// Whether an elementwise kernel on the CPU gets only whole vectors, both for all the elements and
// for each tile. It rounds those that are left over in another way.
bool fills_vectors(std::int64_t elements, std::int64_t tile_elements, int threads);

}  // namespace remate::tape
