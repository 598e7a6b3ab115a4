#include "batch/inferred.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace remate {
namespace {

constexpr double logarithm_noise = 1e-9;

// Returns false if a ratio has no logarithm, as for an empty tensor.
bool append_log_ratios(const std::vector<std::int64_t>& sizes,
                       const std::vector<std::int64_t>& bounds, std::vector<double>& logs) {
  for (std::size_t at = 0; at < sizes.size(); ++at) {
    if (sizes[at] == bounds[at]) {
      logs.push_back(0);
    } else if (sizes[at] > 0 && bounds[at] > 0) {
      logs.push_back(std::log(static_cast<double>(sizes[at]) / static_cast<double>(bounds[at])));
    } else {
      return false;
    }
  }
  return true;
}

double dot(const std::vector<double>& one, const std::vector<double>& other) {
  return std::inner_product(one.begin(), one.end(), other.begin(), 0.0);
}

void subtract(std::vector<double>& from, double factor, const std::vector<double>& part) {
  for (std::size_t at = 0; at < from.size(); ++at) from[at] -= factor * part[at];
}

}  // namespace

InferredSizes::InferredSizes(BatchShapes bound, std::vector<std::int64_t> sizes_at_bound)
    : bound_(std::move(bound)), sizes_at_bound_(std::move(sizes_at_bound)) {}

// One step of Gram-Schmidt: what is left of a sample once the basis has explained its part.
std::optional<InferredSizes::Sample> InferredSizes::beyond_basis(
    const BatchShapes& shapes, const std::vector<std::int64_t>& sizes) const {
  Sample rest;
  for (std::size_t tensor = 0; tensor < shapes.size(); ++tensor) {
    if (!append_log_ratios(shapes[tensor], bound_[tensor], rest.given)) return std::nullopt;
  }
  if (!append_log_ratios(sizes, sizes_at_bound_, rest.inferred)) return std::nullopt;
  for (const Sample& each : basis_) {
    const double share = dot(rest.given, each.given);
    subtract(rest.given, share, each.given);
    subtract(rest.inferred, share, each.inferred);
  }
  return rest;
}

bool InferredSizes::are_known_to_fit(const BatchShapes& shapes) const {
  if (!covers(bound_, shapes)) return false;
  if (sizes_at_bound_.empty() || fitting_.contains(shapes)) return true;
  // What is left of the bound's sizes is the room that they have over this batch's.
  const auto rest = beyond_basis(shapes, sizes_at_bound_);
  return rest && std::sqrt(dot(rest->given, rest->given)) <= logarithm_noise &&
         std::ranges::all_of(rest->inferred, [](double room) { return room >= -logarithm_noise; });
}

bool InferredSizes::add(const BatchShapes& shapes, const std::vector<std::int64_t>& sizes) {
  if (!covers(bound_, shapes) || !covers({sizes_at_bound_}, {sizes})) return false;
  fitting_.insert(shapes);
  auto rest = beyond_basis(shapes, sizes);
  const double length = rest ? std::sqrt(dot(rest->given, rest->given)) : 0;
  if (rest && length > logarithm_noise) {
    for (double& each : rest->given) each /= length;
    for (double& each : rest->inferred) each /= length;
    basis_.push_back(*std::move(rest));
  }
  return true;
}

}  // namespace remate
