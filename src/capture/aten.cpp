#include "capture/aten.hpp"

namespace remate {

const std::map<std::string, std::optional<int>>& aten_fillers() {
  static const std::map<std::string, std::optional<int>> fillers{
      {"empty_like", {}}, {"new_empty", {}}, {"new_empty_strided", {}},
      {"zeros_like", 0},  {"new_zeros", 0},  {"ones_like", 1},
      {"new_ones", 1}};
  return fillers;
}

bool hides_statistics(std::string_view kind) {
  return kind == "native_batch_norm" || kind == "cudnn_batch_norm" || kind == "miopen_batch_norm";
}

}  // namespace remate
