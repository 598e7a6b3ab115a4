// Memory over time, kept current in O(log n) for each change.
//
// A leaf stands for a few consecutive steps. The tree stops short of a single root: each of its
// top nodes is a *region* of the schedule, so that the search sees every peak and not only one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "remate/graph.hpp"

namespace remate {

// The net change and the peak of memory over some steps, relative to the level before them.
struct Stretch {
  static constexpr Bytes no_peak = std::numeric_limits<Bytes>::min() / 2;

  Bytes change = 0;
  Bytes peak = no_peak;

  Stretch then(const Stretch& next) const {
    return {change + next.change, std::max(peak, change + next.peak)};
  }
};

class PeakTree {
 public:
  static constexpr int max_regions = 64;

  // `leaf_count` is a power of two.
  void reset(int leaf_count) {
    leaf_count_ = leaf_count;
    region_count_ = std::min(leaf_count, max_regions);
    nodes_.assign(2 * static_cast<std::size_t>(leaf_count), {});
    area_ = 0;
    commit();
  }

  void set(int leaf, Stretch stretch) {
    int node = leaf_count_ + leaf;
    area_ += static_cast<double>(stretch.change - nodes_[node].change) * (leaf_count_ - leaf);
    for (;; node /= 2) {
      journal_.emplace_back(node, nodes_[node]);
      nodes_[node] = stretch;
      if (node < 2 * region_count_) return;
      stretch = nodes_[node & ~1].then(nodes_[node | 1]);
    }
  }

  void commit() {
    journal_.clear();
    committed_area_ = area_;
  }

  void undo() {
    for (; !journal_.empty(); journal_.pop_back()) {
      nodes_[journal_.back().first] = journal_.back().second;
    }
    area_ = committed_area_;
  }

  std::span<const Stretch> regions() const {
    return std::span(nodes_).subspan(region_count_, region_count_);
  }

  Bytes peak() const {
    return std::accumulate(regions().begin(), regions().end(), Stretch{},
                           std::mem_fn(&Stretch::then))
        .peak;
  }
  int region_of(int leaf) const { return leaf / (leaf_count_ / region_count_); }

  // The leaf in which a region peaks.
  int peak_leaf(int region) const {
    int node = region_count_ + region;
    while (node < leaf_count_) {
      const int left = 2 * node;
      node = nodes_[left].peak == nodes_[node].peak ? left : left + 1;
    }
    return node - leaf_count_;
  }

  // The memory held between leaves, on average.
  double mean_level() const { return area_ / leaf_count_; }

 private:
  int leaf_count_ = 0;
  int region_count_ = 0;
  std::vector<Stretch> nodes_;  // node i has the children 2i and 2i + 1
  std::vector<std::pair<int, Stretch>> journal_;
  double area_ = 0;
  double committed_area_ = 0;
};

}  // namespace remate
