#include "aten/workspace.hpp"

#include <algorithm>
#include <span>
#include <string_view>

#include "aten/rules.hpp"

namespace remate {
namespace {

// Attention and oneDNN's products work in blocks of this size on each thread.
constexpr Bytes thread_block_bytes = 2 << 20;
constexpr Bytes float_bytes = 4;

bool is_one_of(std::string_view kind, std::initializer_list<std::string_view> kinds) {
  return std::ranges::find(kinds, kind) != kinds.end();
}

Bytes bytes_of(const Operand& operand) {
  return operand.elements * operand.item_bytes;
}

template <typename Predicate>
Bytes copies_of(std::span<const Operand> operands, Predicate is_copied) {
  Bytes total = 0;
  for (const Operand& each : operands) total += is_copied(each) ? bytes_of(each) : 0;
  return total;
}

// Operands are cast to the widest type beforehand. A scalar does not count towards that type.
Bytes casts_of(std::span<const Operand> operands) {
  const auto counts = [](const Operand& each) { return each.is_floating && !each.strides.empty(); };
  Bytes widest = 0, total = 0;
  for (const Operand& each : operands) {
    if (counts(each)) widest = std::max(widest, each.item_bytes);
  }
  for (const Operand& each : operands) {
    if (counts(each) && each.item_bytes < widest) total += each.elements * widest;
  }
  return total;
}

bool lacks_blas_layout(const Operand& matrix) {
  if (matrix.strides.size() < 2) return false;
  const auto strides = std::span(matrix.strides).last(2);
  return std::ranges::count(strides, 0) > 0 || std::ranges::count(strides, 1) == 0;
}

}  // namespace

Bytes assumed_workspace(const AtenCall& call, int cpu_threads, bool has_bfloat16) {
  const std::string& kind = call.kind;
  const std::span inputs(call.inputs);
  if (kind.empty() || aten_rule(kind).has_erratic_workspace) {
    return call.made_bytes + copies_of(inputs, [](const Operand&) { return true; });
  }
  const bool reads_any_layout = is_one_of(kind, {"clone", "_to_copy", "copy_", "cat"});
  if (inputs.empty() || reads_any_layout || aten_fillers().contains(kind)) return 0;
  const bool is_gpu = cpu_threads == 0;
  if (call.is_pointwise) return is_gpu ? 0 : casts_of(inputs);

  const Bytes blocks = thread_block_bytes * cpu_threads;
  if (is_one_of(kind, {"mm", "addmm", "bmm", "baddbmm"}) && inputs.size() >= 2) {
    const Bytes copies = copies_of(inputs.last(2), lacks_blas_layout);
    if (is_gpu || inputs.back().item_bytes >= float_bytes) return copies;
    return copies + blocks + (has_bfloat16 ? 0 : 2 * call.made_bytes);
  }
  const bool is_backward = kind.ends_with("_backward");
  if (kind.find("scaled_dot_product") != std::string::npos) {
    // Backward sums the queries' gradient in float32.
    return blocks + (is_backward ? float_bytes * inputs.front().elements : 0);
  }
  const std::string first_word = kind.substr(0, kind.find('_'));
  if (is_backward && is_one_of(first_word, {"slice", "select", "embedding"})) return 0;
  if (call.is_reduction && call.made_bytes < bytes_of(inputs.front())) return 0;
  return copies_of(inputs, [](const Operand& each) { return !each.is_contiguous; });
}

}  // namespace remate
