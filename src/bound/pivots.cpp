#include "bound/pivots.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

namespace remate {
namespace {

constexpr std::size_t shortlist_size = 1024;
constexpr std::size_t batch_size = 64;

struct Ranked {
  OpId op = 0;
  double tightness = 0;
};

// The bytes held across each op in the plain schedule. No plan needs to hold more.
std::vector<Bytes> held_across(const Problem& problem) {
  std::vector<Bytes> change(problem.ops.size() + 1);
  for (const Problem::Tensor& tensor : problem.tensors) {
    if (tensor.bytes == 0 || (tensor.readers.empty() && !tensor.is_output)) continue;
    change[tensor.producer + 1] += tensor.bytes;
    change[tensor.is_output ? problem.op_count() : tensor.readers.back()] -= tensor.bytes;
  }
  std::partial_sum(change.begin(), change.end(), change.begin());
  return change;
}

// The bytes that ancestors make and descendants need, apart from those the pivot's run holds.
std::vector<Bytes> needed_across(const Problem& problem, std::span<const OpId> pivots) {
  const Kin kin = find_kin(problem, pivots);
  std::vector<Bytes> bytes(pivots.size());
  for (const Problem::Tensor& tensor : problem.tensors) {
    if (tensor.bytes == 0) continue;
    std::uint64_t bits = needed_after(tensor, kin) & kin.ancestors[tensor.producer];
    for (; bits != 0; bits &= bits - 1) bytes[std::countr_zero(bits)] += tensor.bytes;
  }
  for (std::size_t bit = 0; bit < pivots.size(); ++bit) {
    for (const Input& input : problem.ops[pivots[bit]].inputs) {
      const Problem::Tensor& tensor = problem.tensors[input.tensor];
      if ((needed_after(tensor, kin) >> bit & 1) != 0) bytes[bit] -= tensor.bytes - input.reused;
    }
  }
  return bytes;
}

std::vector<OpId> tightest(std::vector<Ranked> ranked, std::size_t count) {
  std::ranges::stable_sort(ranked, std::greater(), &Ranked::tightness);
  std::vector<OpId> ops(std::min(count, ranked.size()));
  for (std::size_t at = 0; at < ops.size(); ++at) ops[at] = ranked[at].op;
  return ops;
}

}  // namespace

Kin find_kin(const Problem& problem, std::span<const OpId> pivots) {
  std::vector<std::uint64_t> own(problem.ops.size());
  for (std::size_t bit = 0; bit < pivots.size(); ++bit) own[pivots[bit]] |= std::uint64_t{1} << bit;
  const auto for_each_parent = [&](OpId id, const auto& visit) {
    for (const Input& input : problem.ops[id].inputs) visit(problem.tensors[input.tensor].producer);
    for (const Precedence rule : problem.ops[id].earlier) {
      if (rule.kind != Precedence::Kind::courtesy) visit(rule.op);
    }
  };
  Kin kin{std::vector<std::uint64_t>(own.size()), std::vector<std::uint64_t>(own.size())};
  for (OpId id = 0; id < problem.op_count(); ++id) {
    for_each_parent(
        id, [&](OpId parent) { kin.descendants[id] |= kin.descendants[parent] | own[parent]; });
  }
  for (OpId id = problem.op_count() - 1; id >= 0; --id) {
    for_each_parent(id, [&](OpId parent) { kin.ancestors[parent] |= kin.ancestors[id] | own[id]; });
  }
  return kin;
}

std::uint64_t needed_after(const Problem::Tensor& tensor, const Kin& kin) {
  if (tensor.is_output) return ~std::uint64_t{0};
  std::uint64_t bits = 0;
  for (const OpId reader : tensor.readers) bits |= kin.descendants[reader];
  return bits;
}

std::vector<OpId> choose_pivots(const Problem& problem, Bytes budget, int count,
                                const std::function<bool()>& should_stop) {
  const auto rank = [&](OpId op, Bytes needed) -> Ranked {
    const auto room = static_cast<double>(budget - least_memory(problem, op));
    return {op, static_cast<double>(needed) / (room + 1)};
  };
  const std::vector<Bytes> held = held_across(problem);
  std::vector<Ranked> ranked;
  ranked.reserve(problem.ops.size());
  for (OpId op = 0; op < problem.op_count(); ++op) ranked.push_back(rank(op, held[op]));
  const std::vector<OpId> shortlist = tightest(std::move(ranked), shortlist_size);

  ranked = {};
  for (std::size_t first = 0; first < shortlist.size(); first += batch_size) {
    const auto batch =
        std::span(shortlist).subspan(first, std::min(batch_size, shortlist.size() - first));
    const std::vector<Bytes> needed = needed_across(problem, batch);
    for (std::size_t at = 0; at < batch.size(); ++at) ranked.push_back(rank(batch[at], needed[at]));
    if (should_stop()) break;
  }
  return tightest(std::move(ranked), count);
}

}  // namespace remate
