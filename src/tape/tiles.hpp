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
  // A budget of 0 means unknown until there is a plan. If the first step's is, all steps split as
  // finely as pays. `resident_bytes` includes the gradients to come. `model_width` is the width of
  // the rows between layers.
  void open_step(Bytes budget_bytes, Bytes resident_bytes, std::int64_t model_width);

  bool is_wide(std::int64_t width) const { return width >= 2 * model_width_; }
  // Whether a loss on these logits runs by tiles, in a pass that has made `made_bytes` before them.
  // Once one loss has, later ones do too, so that a shorter batch stays on the same path.
  bool splits_loss(Bytes logit_bytes, Bytes made_bytes);
  // How many tiles to use for a chain that contains a tensor of this size, if sums may be
  // reordered. 1 means that the chain is not split.
  int count_tiles(std::int64_t rows, std::int64_t width, Bytes bytes, bool is_head) const;

 private:
  std::optional<bool> is_budget_known_;
  Bytes room_ = 0;
  std::int64_t model_width_ = 1;
  bool has_split_loss_ = false;
};

// Whether a head takes less memory in `count` tiles than with one whole copy of its logits.
// `loss_bytes` is the logits' size in the loss's type, and `learning_bytes` is the size of the
// head's weights that get a gradient.
bool head_gains_by_tiles(int count, Bytes logit_bytes, Bytes loss_bytes, Bytes learning_bytes);

// Rounds the rows so that each tile is aligned like the whole, since a GPU's sums depend on that.
std::int64_t rows_in_a_loss_tile(std::int64_t rows, Bytes row_bytes, bool is_gpu);

// Whether an elementwise CPU kernel gets only whole SIMD vectors, both for the whole tensor and for
// each tile. Leftover elements are rounded differently, so tiling would change the result.
bool fills_vectors(std::int64_t elements, std::int64_t tile_elements, int threads);

}  // namespace remate::tape
