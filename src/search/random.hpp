// Random numbers that do not depend on the standard library's distributions.
#pragma once

#include <bit>
#include <cstdint>
#include <iterator>

namespace remate {

// SplitMix64.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t bits() {
    std::uint64_t mixed = state_ += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111eb;
    return mixed ^ (mixed >> 31);
  }

  int below(std::uint64_t count) { return static_cast<int>((bits() >> 32) * count >> 32); }
  double fraction() { return static_cast<double>((bits() >> 11) + 1) * 0x1p-53; }  // never 0
  bool chance(double probability) { return fraction() <= probability; }

  // Draws from 1 to about `limit`, with each power of two as likely as the next.
  int scale(unsigned limit) {
    const int low = 1 << below(std::bit_width(limit));
    return low + below(low);
  }

  // Like `scale`, but on either side of zero, and zero can be drawn.
  int signed_scale(unsigned limit) { return chance(0.5) ? scale(limit) - 1 : -scale(limit); }

  template <typename Items>
  auto pick(const Items& items) {
    return items[below(std::size(items))];
  }

 private:
  std::uint64_t state_;
};

}  // namespace remate
