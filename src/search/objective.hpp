// What the search minimises: the overhead, plus a price on each region's bytes over the target.
#pragma once

#include <array>

#include "search/random.hpp"
#include "search/timeline.hpp"

namespace remate {

// Prices are in shares of the plain cost for each byte.
struct Prices {
  double start = 0;
  double lowest = 0;
  double highest = 0;
  double holding = 0;  // on mean memory: it steers moves that change neither cost nor peak
};

// A timeline as the objective sees it.
struct Score {
  struct Excess {
    int region = 0;
    double bytes = 0;
  };

  double energy = 0;
  double penalty = 0;  // the part of the energy that bytes over the target make
  Bytes peak_bytes = 0;
  int peak_region = 0;
  int excess_count = 0;
  std::array<Excess, PeakTree::max_regions> excesses;
};

class Objective {
 public:
  Objective(Bytes target, const Prices& prices);

  Bytes target() const { return target_; }
  void set_target(Bytes target) { target_ = target; }

  void evaluate(Timeline& timeline, Score& score) const;

  // What it would gain to free some bytes from one region to another.
  double relief(const Score& score, int first_region, int last_region, double bytes) const;

  // A step where memory is short, or the peak if the timeline fits.
  Place hot_place(Timeline& timeline, const Score& score, Random& random) const;

  // Raises the price where the timeline is over the target, or lowers all if it fits, so that the
  // search keeps crossing the line.
  void adapt(const Score& score);

 private:
  Bytes target_;
  Prices limits_;
  std::array<double, PeakTree::max_regions> prices_;
};

}  // namespace remate
