#include "search/lottery.hpp"

#include <algorithm>
#include <cmath>

namespace remate {
namespace {

constexpr int tickets_per_tensor = 4;  // on average

// draw_near looks least_reach tickets to either side, times a random factor.
constexpr int least_reach = 16;
constexpr int most_reaches = 16;

}  // namespace

Lottery::Lottery(const Problem& problem) {
  double total = 0;
  for (const Problem::Tensor& tensor : problem.tensors) total += std::sqrt(tensor.bytes);
  const double rate = tickets_per_tensor * (problem.tensor_count() / std::max(total, 1.0));
  double owed = 0;
  for (const Problem::Op& op : problem.ops) {
    first_ticket_.push_back(static_cast<int>(tickets_.size()));
    for (const TensorId output : op.outputs) {
      owed += rate * std::sqrt(problem.tensors[output].bytes);
      for (; owed >= 1; owed -= 1) tickets_.push_back(output);
    }
  }
}

TensorId Lottery::draw_near(OpId op, Random& random) const {
  const int reach = least_reach * random.scale(most_reaches);
  const int first = std::max(first_ticket_[op] - reach, 0);
  const int end = std::min(first_ticket_[op] + reach, static_cast<int>(tickets_.size()));
  return tickets_[first + random.below(end - first)];
}

}  // namespace remate
