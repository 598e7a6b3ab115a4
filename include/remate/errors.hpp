// Everything that Remate throws. Each message names the cause.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace remate {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A malformed graph, plan file, budget or option.
class InputError : public Error {
 public:
  using Error::Error;
};

// A file that cannot be read or written.
class FileError : public InputError {
 public:
  FileError(const std::string& message, int error_number)
      : InputError(message), error_number_(error_number) {}

  int error_number() const { return error_number_; }

 private:
  int error_number_;
};

// Steps that break the graph's rules or the plan's budget.
class InvalidPlan : public Error {
 public:
  using Error::Error;
};

// No plan was found within the budget.
class BudgetError : public Error {
 public:
  BudgetError(const std::string& message, std::int64_t smallest_budget,
              bool proven_impossible = false)
      : Error(message), smallest_budget_(smallest_budget), proven_impossible_(proven_impossible) {}

  // In bytes. Planning again with this budget succeeds.
  std::int64_t smallest_budget() const { return smallest_budget_; }

  // False if a plan may exist that the solver did not find.
  bool proven_impossible() const { return proven_impossible_; }

 private:
  std::int64_t smallest_budget_;
  bool proven_impossible_;
};

}  // namespace remate
