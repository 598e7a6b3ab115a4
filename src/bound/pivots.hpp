// The ops at which a bound is worth working out.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "schedule/problem.hpp"

namespace remate {

// For up to 64 pivots at once, bit i for pivots[i]. A pivot is in neither set.
struct Kin {
  std::vector<std::uint64_t> ancestors;    // ops that have run when it first runs, in every plan
  std::vector<std::uint64_t> descendants;  // ops that have not
};

Kin find_kin(const Problem& problem, std::span<const OpId> pivots);

// The pivots after which some descendant reads the tensor, or for a graph output all of them.
std::uint64_t needed_after(const Problem::Tensor& tensor, const Kin& kin);

// The ops that leave least room for what is needed after them, the tightest first. The budget is
// at least every op's least memory. Stopping early leaves fewer to choose from, but never none.
std::vector<OpId> choose_pivots(const Problem& problem, Bytes budget, int count,
                                const std::function<bool()>& should_stop);

}  // namespace remate
