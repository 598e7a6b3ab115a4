#include "tape/tiles.hpp"

#include <algorithm>
#include <array>

namespace remate::tape {
namespace {

constexpr Bytes smallest_split = 2 << 20;
constexpr int most_tiles = 64;

std::int64_t divide_up(std::int64_t count, std::int64_t parts) {
  return (count + parts - 1) / parts;
}

}  // namespace

void TileRule::open_step(Bytes budget_bytes, Bytes resident_bytes, std::int64_t model_width) {
  const bool is_known = is_budget_known_.value_or(budget_bytes > 0);
  is_budget_known_ = is_known;
  room_ = is_known ? budget_bytes - resident_bytes : 0;
  model_width_ = model_width;
}

bool TileRule::splits_loss(Bytes logit_bytes, Bytes made_bytes) {
  // A plain loss holds three tensors of the logits' size, and a step needs room for twice its
  // activations to go unrecorded.
  constexpr int copies = 6;
  if (logit_bytes < smallest_split) return false;
  has_split_loss_ |= made_bytes + copies * logit_bytes > room_;
  return has_split_loss_;
}

int TileRule::count_tiles(std::int64_t rows, std::int64_t width, Bytes bytes, bool is_head) const {
  // A gated MLP's backward holds five wide tensors beside a layer's others. A loss holds three and
  // little else, and reads a large weight for each tile, so it may take half the room.
  const int tiles_in_the_room = is_head ? 6 : 16;
  // With fewer rows, a matrix product spends its time on reading the weight.
  constexpr std::int64_t fewest_rows = 64;
  if (bytes < smallest_split || !is_wide(width)) return 1;
  int count = 1;
  // Tiles much smaller than the tensors between layers lower the peak no further.
  while (tiles_in_the_room * bytes > count * room_ && count * model_width_ < 2 * width &&
         count < most_tiles && 2 * fewest_rows * count <= rows) {
    count *= 2;
  }
  return count;
}

bool head_gains_by_tiles(int count, Bytes logit_bytes, Bytes loss_bytes, Bytes learning_bytes) {
  // A tile's loss holds three tensors, and its weights' gradients are added to the others' in a
  // copy.
  return 3 * loss_bytes / count + 2 * learning_bytes < logit_bytes;
}

std::int64_t rows_in_a_loss_tile(std::int64_t rows, Bytes row_bytes, bool is_gpu) {
  constexpr std::int64_t aligned_rows = 16;
  const Bytes cache_bytes = is_gpu ? 16 << 20 : 512 << 10;
  const std::int64_t wanted = std::max(cache_bytes / row_bytes, divide_up(rows, most_tiles));
  return aligned_rows * divide_up(wanted, aligned_rows);
}

bool fills_vectors(std::int64_t elements, std::int64_t tile_elements, int threads) {
  constexpr std::int64_t lanes = 64;  // two of the widest vectors, of the narrowest type
  // ATen starts one task for each grain of elements, up to the threads, and cuts the range evenly.
  const auto is_even = [threads](std::int64_t count) {
    return std::ranges::all_of(std::array<std::int64_t, 2>{2048, 32768}, [&](std::int64_t grain) {
      const auto tasks = std::clamp<std::int64_t>(divide_up(count, grain), 1, threads);
      return count % (tasks * lanes) == 0;
    });
  };
  return is_even(elements) && is_even(tile_elements) && is_even(elements % tile_elements);
}

}  // namespace remate::tape
