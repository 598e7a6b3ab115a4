// What the search minimises: the overhead, plus a penalty on each region's bytes over the target.
//
//   hard  |     /       soft  |       /
//         |    /              |     _/
//         |___/               |__.-'
//             ^ target           ^  ^ target
//                                margin
//
// Under the hard penalty a large tensor can hardly be traded for several small ones: room to spare
// earns nothing, and the first byte over is dear. The soft one, an augmented Lagrangian, has the
// same slope on both sides of the target, so each part of such a trade can pass on its own.
#pragma once

#include <array>

#include "search/random.hpp"
#include "search/timeline.hpp"

namespace remate {

// A timeline as the objective sees it.
struct Score {
  struct Excess {
    int region = 0;
    double bytes = 0;  // over the target less the region's margin
  };

  // The energy is the figure that the search minimises.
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

  // Sets the excess bytes over which the soft penalty's slope grows by the first price. With 0 the
  // penalty is hard.
  void set_softness(double bytes);

  void evaluate(Timeline& timeline, Score& score) const;

  // How much the penalty would fall if `bytes` were freed in each of these regions.
  double relief(const Score& score, int first_region, int last_region, double bytes) const;

  // Draws a hot place: a step where memory is short, or the peak if the timeline fits.
  Place hot_place(Timeline& timeline, const Score& score, Random& random) const;

  // Makes bytes dearer where the timeline is over the target and cheaper where there is room, so
  // that the search keeps crossing the line.
  void adapt(const Score& score);

 private:
  bool is_soft() const { return stiffness_ > 0; }
  void adapt_prices(const Score& score);
  void adapt_margins(const Score& score);

  Bytes target_;
  double first_price_;
  std::array<double, PeakTree::max_regions> prices_;
  double stiffness_ = 0;  // the soft penalty's second derivative
  std::array<double, PeakTree::max_regions> margins_{};
};

}  // namespace remate
