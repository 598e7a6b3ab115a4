// A sweep's curve of memory against time. No text ends in a newline.
#pragma once

#include <span>
#include <string>

#include "planner/sweep.hpp"

namespace remate {

std::string curve_table(std::span<const SweepPoint> curve);
std::string curve_json(std::span<const SweepPoint> curve);
std::string curve_csv(std::span<const SweepPoint> curve);

}  // namespace remate
