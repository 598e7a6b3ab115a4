#include <algorithm>
#include <numeric>

#include "search/seeds.hpp"
#include "search/walk.hpp"

namespace remate {
namespace {

// An op's tail is all its descendants. One parameter's update is under this limit, and the rest of
// a network is over it.
constexpr std::size_t largest_tidied_tail = 64;
constexpr int longest_path = 32;

class Tidier {
 public:
  Tidier(const Problem& problem, const Steps& plain)
      : problem_(problem), timeline_(problem, plain) {}

  Steps run() {
    measure_paths();
    for (OpId op = problem_.op_count() - 1; op >= 0; --op) hoist_tail(op);
    for (OpId op = 0; op < problem_.op_count(); ++op) hoist(op);
    for (OpId op = problem_.op_count() - 1; op >= 0; --op) sink(op);
    return timeline_.steps();
  }

 private:
  RunId run_of(OpId op) const { return timeline_.runs_of(op).front(); }
  Place place(OpId op) const { return timeline_.place(run_of(op)); }

  void for_each_parent(OpId op, const auto& visit) const {
    for (const Input& input : problem_.ops[op].inputs) {
      visit(problem_.tensors[input.tensor].producer);
    }
    for (const Precedence rule : problem_.ops[op].earlier) visit(rule.op);
  }

  void for_each_reader(OpId op, const auto& visit) const {
    for (const TensorId output : problem_.ops[op].outputs) {
      for (const OpId reader : problem_.tensors[output].readers) visit(reader);
    }
  }

  void measure_paths() {
    depth_.assign(problem_.ops.size(), 0);
    height_.assign(problem_.ops.size(), 0);
    for (OpId op = 0; op < problem_.op_count(); ++op) {
      for_each_reader(op,
                      [&](OpId next) { depth_[next] = std::max(depth_[next], depth_[op] + 1); });
    }
    for (OpId op = problem_.op_count() - 1; op >= 0; --op) {
      for_each_reader(op,
                      [&](OpId next) { height_[op] = std::max(height_[op], height_[next] + 1); });
    }
  }

  void join(OpId op) {
    if (in_group_.insert(op)) group_.push_back(op);
  }

  // Moves an op's tail up to run right after it, if the tail is small and that frees memory.
  void hoist_tail(OpId root) {
    if (height_[root] > longest_path) return;
    group_.clear();
    in_group_.clear();
    for_each_reader(root, [&](OpId reader) { join(reader); });
    for (std::size_t at = 0; at < group_.size(); ++at) {
      if (group_.size() > largest_tidied_tail) return;
      for_each_reader(group_[at], [&](OpId reader) { join(reader); });
    }
    // A parent near both ends of the graph moves with the tail. The tail waits for any other.
    Place after = place(root);
    for (std::size_t at = 0; at < group_.size(); ++at) {
      if (group_.size() > 2 * largest_tidied_tail) return;
      for_each_parent(group_[at], [&](OpId parent) {
        if (in_group_.contains(parent) || place(parent) <= after) return;
        if (depth_[parent] <= longest_path && height_[parent] <= longest_path) return join(parent);
        after = place(parent);
      });
    }
    std::erase_if(group_, [&](OpId op) { return place(op) <= after; });
    std::ranges::sort(group_, {}, [&](OpId op) { return place(op); });
    const double level = timeline_.profile().mean_level();
    for (const OpId op : group_) {
      timeline_.move(run_of(op), after + 1);
      after = place(op);
    }
    if (timeline_.profile().mean_level() < level) {
      keep();
    } else {
      timeline_.undo();
    }
  }

  // An op that frees more than it makes runs as early as it can still do so.
  void hoist(OpId op) {
    Place after = -1;
    for_each_parent(op, [&](OpId parent) { after = std::max(after, place(parent)); });
    Bytes freed = 0;
    for (const Input& input : problem_.ops[op].inputs) {
      const Bytes bytes = problem_.tensors[input.tensor].bytes;
      const int at = timeline_.next_use(input.tensor, place(op));
      if (timeline_.held_until(input.tensor, at + 1) || 2 * bytes < problem_.ops[op].output_bytes) {
        continue;
      }
      freed += bytes;
      after = std::max(after, timeline_.place(timeline_.uses_of(input.tensor)[at - 1].run));
    }
    if (freed <= problem_.ops[op].output_bytes || problem_.ops[op].workspace > 0) return;
    timeline_.move(run_of(op), after + 1);
    keep();
  }

  // An op that makes more than it reads runs just before it is needed.
  void sink(OpId id) {
    const Problem::Op& op = problem_.ops[id];
    Bytes read = 0;
    for (const Input& input : op.inputs) read += problem_.tensors[input.tensor].bytes;
    Bytes kept = 0;
    for (const TensorId output : op.outputs) {
      if (timeline_.held_until(output, 1)) kept += problem_.tensors[output].bytes;
    }
    if (kept <= read || kept < op.output_bytes + op.workspace) return;
    Place before = timeline_.end();
    for_each_reader(id, [&](OpId reader) { before = std::min(before, place(reader)); });
    for (const Precedence rule : op.later) before = std::min(before, place(rule.op));
    timeline_.move(run_of(id), before);
    keep();
  }

  // Commits, and rebalances now and then, since many runs in one bucket make edits slow.
  void keep() {
    timeline_.commit();
    if (timeline_.work() < next_rebalance_) return;
    timeline_.rebalance();
    next_rebalance_ = timeline_.work() + 4 * std::int64_t{timeline_.size()};
  }

  const Problem& problem_;
  Timeline timeline_;
  std::vector<int> depth_;   // the longest path of tensors to each op
  std::vector<int> height_;  // and from it
  std::vector<OpId> group_;
  Marks in_group_;
  std::int64_t next_rebalance_ = 0;
};

}  // namespace

Steps tidy_order(const Problem& problem) {
  Steps plain(problem.ops.size());
  std::iota(plain.begin(), plain.end(), 0);
  return Tidier(problem, plain).run();
}

}  // namespace remate
