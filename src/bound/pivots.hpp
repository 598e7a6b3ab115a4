// Chooses pivots: the ops at which the bound of cut.hpp is worth working out.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "schedule/problem.hpp"

namespace remate {

// Each op's relation to up to 64 pivots, with bit i for pivots[i]. A pivot is not its own kin.
struct Kin {
  std::vector<std::uint64_t> ancestors;    // ops that precede the pivot's first run in every plan
  std::vector<std::uint64_t> descendants;  // ops that follow it in every plan
};

Kin find_kin(const Problem& problem, std::span<const OpId> pivots);

// A bit for each pivot that has a descendant reading the tensor. A graph output has all bits set.
std::uint64_t needed_after(const Problem::Tensor& tensor, const Kin& kin);

// The ops that leave least room for what is needed after them, the tightest first. The budget is
// at least every op's least memory. Stopping early leaves fewer to choose from, but never none.
std::vector<OpId> choose_pivots(const Problem& problem, Bytes budget, int count,
                                const std::function<bool()>& should_stop);

}  // namespace remate
