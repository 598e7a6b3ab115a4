// A budget that is accepted is in range.
#include "remate/budget.hpp"

#include "graph/limits.hpp"
#include "target.hpp"

void remate::try_input(std::string_view text) {
  const Budget budget = parse_budget(text);
  require(budget.kind != Budget::Kind::bytes ||
          (budget.bytes > 0 && budget.bytes <= max_total_bytes));
  require(budget.kind != Budget::Kind::share || budget.share > 0);
}
