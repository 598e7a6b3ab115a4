#include "aten/rules.hpp"

#include <algorithm>

namespace remate {

const std::map<std::string, std::optional<int>>& aten_fillers() {
  static const std::map<std::string, std::optional<int>> fillers{
      {"empty_like", {}}, {"new_empty", {}}, {"new_empty_strided", {}},
      {"zeros_like", 0},  {"new_zeros", 0},  {"ones_like", 1},
      {"new_ones", 1}};
  return fillers;
}

AtenRule aten_rule(std::string_view kind) {
  const auto is_among = [kind](std::initializer_list<std::string_view> kinds) {
    return std::ranges::find(kinds, kind) != kinds.end();
  };
  const auto mentions = [kind](std::string_view part) { return kind.find(part) != kind.npos; };
  return {
      .hides_statistics = is_among({"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm",
                                    "batch_norm_update_stats", "batch_norm_gather_stats",
                                    "batch_norm_gather_stats_with_counts"}),
      .decides =
          is_among({"topk", "sort", "argsort", "argmax", "argmin", "kthvalue", "multinomial"}),
      .has_own_random_state = is_among({"_cudnn_rnn", "miopen_rnn", "_cudnn_init_dropout_state"}),
      .hides_view = is_among({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}),
      .only_allocates = is_among({"empty", "empty_like", "empty_strided", "empty_permuted",
                                  "new_empty", "new_empty_strided"}),
      .picks = is_among({"index", "index_select", "gather", "take", "embedding"}),
      .reads_value = kind == "_local_scalar_dense",
      // These LU and LDL ops are listed because their pivot indices count from one.
      .rejects_zeros =
          is_among({"multinomial", "_standard_gamma", "_sample_dirichlet", "_assert_async",
                    "linalg_lu_solve", "lu_unpack", "linalg_ldl_solve"}),
      .has_erratic_workspace = mentions("conv") || mentions("rnn") || mentions("fft") ||
                               mentions("cudnn") || mentions("miopen") ||
                               (mentions("linalg") && !mentions("vector")),
      .hidden_write = is_among({"_cudnn_rnn", "miopen_rnn"})                     ? "dropout_state"
                      : is_among({"_cudnn_rnn_backward", "miopen_rnn_backward"}) ? "reserve"
                                                                                 : "",
  };
}

bool is_pure_library(std::string_view name) {
  return name == "aten" || name == "bitsandbytes" || name == "torchao";
}

}  // namespace remate
