#include "tape/experience.hpp"

#include <algorithm>

namespace remate::tape {
namespace {

constexpr std::size_t most_costs = 200'000;
constexpr std::size_t most_sites = 1'000'000;
constexpr double unknown_workspace_share = 2;

}  // namespace

const Cost* Costs::find(Key key) const {
  const auto found = known_.find(key);
  return found == known_.end() ? nullptr : &found->second;
}

void Costs::add(Key key, const Cost& cost) {
  if (known_.size() >= most_costs) known_.clear();
  known_[key] = cost;
}

void Costs::note_workspace(const Operation& operation, Bytes workspace, Bytes touched_bytes) {
  double& share = workspace_shares_[operation.key];
  share = std::max(share, 1.0 * workspace / std::max<Bytes>(1, touched_bytes));
}

Bytes Costs::guess_peak(const Operation& operation, Bytes input_bytes, Bytes output_bytes) const {
  const auto found = workspace_shares_.find(operation.key);
  const double share = found == workspace_shares_.end() ? unknown_workspace_share : found->second;
  return output_bytes + static_cast<Bytes>(share * (input_bytes + output_bytes));
}

bool Experience::needs_check(Key site) {
  if (met_sites.contains(site)) return suspect_sites.contains(site);
  if (met_sites.size() >= most_sites) met_sites.clear();
  met_sites.insert(site);
  return true;
}

}  // namespace remate::tape
