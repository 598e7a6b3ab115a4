// A mixed integer program: minimise the cost of columns within their bounds and those of the rows.
#pragma once

#include <limits>
#include <vector>

namespace remate {

inline constexpr int no_column = -1;
inline constexpr double unbounded = std::numeric_limits<double>::infinity();

struct Term {
  int column = no_column;  // a term without one is zero
  double factor = 1;
};

struct IntegerProgram {
  std::vector<double> costs;
  std::vector<double> lower;
  std::vector<double> upper;
  std::vector<bool> is_integer;

  std::vector<double> row_lower;
  std::vector<double> row_upper;
  std::vector<int> row_starts{0};  // each row's first index in `terms`, and then their end
  std::vector<Term> terms;

  int column_count() const { return static_cast<int>(costs.size()); }
  int row_count() const { return static_cast<int>(row_lower.size()); }

  int add_continuous(double most) {
    costs.push_back(0);
    lower.push_back(0);
    upper.push_back(most);
    is_integer.push_back(false);
    return column_count() - 1;
  }

  int add_binary(double cost) {
    const int column = add_continuous(1);
    costs[column] = cost;
    is_integer[column] = true;
    return column;
  }

  // No column may be in two of its terms.
  void add_row(double least, const std::vector<Term>& sum, double most) {
    for (const Term term : sum) {
      if (term.column != no_column && term.factor != 0) terms.push_back(term);
    }
    row_starts.push_back(static_cast<int>(terms.size()));
    row_lower.push_back(least);
    row_upper.push_back(most);
  }
};

}  // namespace remate
