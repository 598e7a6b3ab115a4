#include "milp/prove.hpp"

#include <algorithm>
#include <chrono>

#include "bound/pivots.hpp"
#include "milp/highs.hpp"
#include "milp/scale.hpp"

namespace remate {
namespace {

constexpr std::chrono::seconds most_time{20};
constexpr double proof_share_of_time = 0.5;
constexpr std::size_t most_pivots = 8;

// Above what HiGHS's tolerances can add to a bound, in the program's units of cost.
constexpr double absolute_margin = 1e-5;
constexpr double relative_margin = 1e-6;

// The bound's program for several pivots at once. Each pivot has its own choice of what to hold,
// and an op that any of them needs again is paid for once.
class PivotProgram {
 public:
  PivotProgram(const Problem& problem, Bytes budget)
      : problem_(problem),
        budget_(budget),
        scale_(problem, budget - problem.resident_bytes),
        repeated_(problem.ops.size(), no_column) {}

  const IntegerProgram& program() const { return program_; }

  void add_pivot(OpId pivot) {
    const Kin kin = find_kin(problem_, std::span(&pivot, 1));
    std::vector<Bytes> bytes;
    for (const Problem::Tensor& tensor : problem_.tensors) bytes.push_back(tensor.bytes);
    for (const Input& input : problem_.ops[pivot].inputs) bytes[input.tensor] = input.reused;

    std::vector<int> runs_later(problem_.ops.size(), no_column);
    std::vector<Term> memory;
    for (OpId op = problem_.op_count() - 1; op >= 0; --op) {
      if (op == pivot || kin.descendants[op] != 0) continue;
      for (const TensorId output : problem_.ops[op].outputs) {
        const Problem::Tensor& tensor = problem_.tensors[output];
        const bool is_needed = needed_after(tensor, kin) != 0;
        const auto may_read = [&](OpId reader) { return runs_later[reader] != no_column; };
        if (bytes[output] == 0 || !(is_needed || std::ranges::any_of(tensor.readers, may_read))) {
          continue;
        }
        if (runs_later[op] == no_column) runs_later[op] = add_run(op, pivot, kin);
        const int held = program_.add_binary(0);
        memory.push_back({held, scale_(bytes[output])});
        if (is_needed) program_.add_row(1, {{held}, {runs_later[op]}}, unbounded);
        for (const OpId reader : tensor.readers) {
          if (is_needed || !may_read(reader)) continue;
          program_.add_row(0, {{held}, {runs_later[op]}, {runs_later[reader], -1}}, unbounded);
        }
      }
    }
    program_.add_row(-unbounded, memory, scale_(budget_ - least_memory(problem_, pivot)));
  }

 private:
  // An op that is no ancestor of the pivot may first run after it, at no extra cost.
  int add_run(OpId op, OpId pivot, const Kin& kin) {
    const int column = program_.add_binary(0);
    if (kin.ancestors[op] == 0) return column;
    if (problem_.ops[op].runs_once) program_.upper[column] = 0;
    for (const auto [writer, kind] : problem_.ops[op].later) {
      const bool has_written = writer == pivot || kin.ancestors[writer] != 0;
      if (kind == Precedence::Kind::every_run && has_written) program_.upper[column] = 0;
    }
    if (repeated_[op] == no_column) {
      repeated_[op] = program_.add_binary(plain_cost_units * problem_.ops[op].cost);
    }
    program_.add_row(0, {{repeated_[op]}, {column, -1}}, unbounded);
    return column;
  }

  const Problem& problem_;
  Bytes budget_;
  ByteScale scale_;
  IntegerProgram program_;
  std::vector<int> repeated_;
};

}  // namespace

double tighten_bound(const Problem& problem, Bytes budget, const Bound& bound, Workers& workers) {
  const auto deadline = std::chrono::steady_clock::now() + most_time;
  const auto should_stop = [&] {
    return workers.cancelled() || workers.share_of_time_used() > proof_share_of_time ||
           std::chrono::steady_clock::now() > deadline;
  };
  double overhead = bound.overhead;
  workers.run(1, [&](int) {
    PivotProgram pivots(problem, budget);
    const std::size_t count = std::min(most_pivots, bound.pivots.size());
    // Twice as many pivots each time, so that a bound is in hand if the time runs out.
    for (std::size_t added = 0; added < count && !should_stop();) {
      for (const std::size_t goal = std::clamp<std::size_t>(2 * added, 1, count); added < goal;) {
        pivots.add_pivot(bound.pivots[added++].pivot);
      }
      if (pivots.program().costs.empty()) continue;
      const double proven = solve(pivots.program(), {.should_stop = should_stop}).bound;
      if (proven == unbounded) break;
      overhead =
          std::max(overhead, (proven * (1 - relative_margin) - absolute_margin) / plain_cost_units);
    }
  });
  return overhead;
}

}  // namespace remate
