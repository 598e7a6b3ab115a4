// What the search minimises: the overhead, plus a price on each region's bytes over the target.
#pragma once

#include <array>

#include "search/random.hpp"
#include "search/timeline.hpp"

namespace remate {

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
  // The price is a first guess at what a byte is worth, as a share of the plain cost.
  Objective(Bytes target, double price);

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
  double first_price_;
  std::array<double, PeakTree::max_regions> prices_;
};

}  // namespace remate
