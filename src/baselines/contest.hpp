// Compares the schedules that the classic rules offer.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "baselines/rebuilder.hpp"

namespace remate {

struct Entry {
  Steps steps;
  Bytes peak_bytes = 0;
  double overhead = 0;
};

Bytes peak_of(const Problem& problem, const Steps& steps);

// The cost of the repeats, as a share of the plain cost.
double overhead_of(const Problem& problem, const Steps& steps);

class Contest {
 public:
  enum class Verdict : std::uint8_t { fits, over_budget, given_up };

  // Without a budget nothing fits. Once `should_stop` says so, every schedule is given up.
  Contest(const Problem& problem, std::optional<Bytes> budget, Limits limits,
          std::function<bool()> should_stop);

  bool has_budget() const { return budget_.has_value(); }

  // Enters the schedule that `write` makes. Its limits rule out any costlier than the best fit.
  Verdict enter(const std::function<std::optional<Steps>(Limits)>& write);

  const std::optional<Entry>& cheapest() const { return cheapest_; }  // among those that fit
  const std::optional<Entry>& smallest() const { return smallest_; }  // among those that do not

 private:
  const Problem& problem_;
  std::optional<Bytes> budget_;
  Limits limits_;
  std::function<bool()> should_stop_;
  std::optional<Entry> cheapest_;
  std::optional<Entry> smallest_;
};

}  // namespace remate
