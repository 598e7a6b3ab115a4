// What fills a schedule's peak: the answer to "why does it not fit?".
#pragma once

#include <span>
#include <string>
#include <vector>

#include "remate/plan.hpp"
#include "report/occupancy.hpp"

namespace remate {

struct Peak {
  struct Entry {
    std::string name;
    std::string layer;
    Role role = Role::weights;
    Bytes bytes = 0;
  };

  Bytes bytes = 0;
  const Op* op = nullptr;  // none in a graph without ops
  RoleBytes by_role{};
  std::vector<Entry> largest;  // resident tensors included
  std::size_t other_count = 0;
  Bytes other_bytes = 0;
};

// The graph and the steps must be valid.
Peak find_peak(const Graph& graph, std::span<const OpId> steps, std::size_t shown = 5);
Peak find_peak(const Graph& graph, const Plan& plan, std::size_t shown = 5);

// The peak's size, its split by role and its largest tensors, under a title such as "Plain peak".
std::string peak_table(const Peak& peak, const std::string& title);

// The largest tensors as one line, for an error.
std::string peak_list(const Peak& peak);

// What to add to a framework's error when it runs out of memory while following the plan.
std::string explain_exhaustion(const Graph& graph, const Plan& plan);

}  // namespace remate
