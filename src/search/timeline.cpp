#include "search/timeline.hpp"

#include <algorithm>
#include <bit>

namespace remate {
namespace {

constexpr int steps_per_bucket = 8;  // at most, after rebalancing

Place make_place(int bucket, std::int64_t index) {
  return (Place{bucket} << 32) + index;
}

}  // namespace

Timeline::Timeline(const Problem& problem, std::span<const OpId> steps)
    : problem_(&problem),
      buckets_(1),
      runs_of_(problem.ops.size()),
      uses_of_(problem.tensors.size()),
      repeated_index_(problem.ops.size()),
      is_stale_(1) {
  runs_.reserve(steps.size());
  for (const OpId op : steps) attach(op, end());
  rebalance();
}

Steps Timeline::steps() const {
  Steps result;
  result.reserve(size_);
  for (const std::vector<RunId>& bucket : buckets_) {
    for (const RunId run : bucket) result.push_back(op(run));
  }
  return result;
}

Place Timeline::end() const {
  return make_place(static_cast<int>(buckets_.size()) - 1, std::ssize(buckets_.back()));
}

RunId Timeline::run_near(Place from, int distance) const {
  const int last = static_cast<int>(buckets_.size()) - 1;
  int bucket = bucket_of(from);
  std::int64_t index = index_of(from) + distance;
  if (std::abs(distance) > 4 * steps_per_bucket) {
    bucket = std::clamp<std::int64_t>(bucket + std::int64_t{distance} * last / size_, 0, last);
    index = std::abs(distance) % steps_per_bucket;
  }
  while (index < 0 && bucket > 0) index += std::ssize(buckets_[--bucket]);
  index = std::max<std::int64_t>(index, 0);
  for (; bucket <= last; index -= std::ssize(buckets_[bucket++])) {
    if (index < std::ssize(buckets_[bucket])) return buckets_[bucket][index];
  }
  for (bucket = last; buckets_[bucket].empty();) --bucket;
  return buckets_[bucket].back();
}

const PeakTree& Timeline::profile() {
  for (const int bucket : stale_) {
    Stretch total;
    for (const RunId run : buckets_[bucket]) total = total.then(runs_[run].memory);
    tree_.set(bucket, total);
    is_stale_[bucket] = 0;
    work_ += 2 + std::ssize(buckets_[bucket]) / 8;
  }
  stale_.clear();
  return tree_;
}

Place Timeline::peak_place(int region) {
  const int bucket = profile().peak_leaf(region);
  Place found = make_place(bucket, 0);
  Stretch total;
  for (const RunId run : buckets_[bucket]) {
    const Stretch longer = total.then(runs_[run].memory);
    if (longer.peak > total.peak) found = place(run);
    total = longer;
  }
  return found;
}

RunId Timeline::insert(OpId op, Place before) {
  const RunId run = attach(op, before);
  journal_.push_back({run, op, before, true});
  return run;
}

void Timeline::erase(RunId run) {
  journal_.push_back({run, op(run), place(run), false});
  detach(run);
}

void Timeline::move(RunId run, Place before) {
  if (bucket_of(before) == bucket_of(place(run)) && before > place(run)) --before;
  const OpId moved = op(run);
  erase(run);
  insert(moved, before);
}

bool Timeline::edits_are_legal() const {
  return std::ranges::all_of(journal_, [&](const Edit& edit) { return is_legal(edit.op); });
}

bool Timeline::is_legal(OpId id) const {
  const Problem::Op& op = problem_->ops[id];
  const std::vector<RunId>& runs = runs_of_[id];
  if (runs.empty() || (op.runs_once && runs.size() > 1)) return false;
  const auto starts_written = [&](TensorId tensor) { return uses_of_[tensor].front().writes; };
  const auto in_order = [&](OpId earlier, OpId later, Precedence::Kind kind) {
    const std::vector<RunId>& before = runs_of_[earlier];
    const std::vector<RunId>& after = runs_of_[later];
    if (before.empty() || after.empty()) return false;
    const bool every_run = kind == Precedence::Kind::every_run;
    return place(every_run ? before.back() : before.front()) < place(after.front());
  };
  using std::ranges::all_of;
  return all_of(op.outputs, starts_written) && all_of(op.inputs, starts_written, &Input::tensor) &&
         all_of(op.earlier, [&](Precedence rule) { return in_order(rule.op, id, rule.kind); }) &&
         all_of(op.later, [&](Precedence rule) { return in_order(id, rule.op, rule.kind); });
}

void Timeline::commit() {
  profile();
  tree_.commit();
  journal_.clear();
  committed_overhead_ = overhead_;
}

void Timeline::undo() {
  for (; !journal_.empty(); journal_.pop_back()) {
    const Edit& edit = journal_.back();
    if (edit.inserted) {
      detach(edit.run);
    } else {
      attach(edit.op, edit.place);
    }
  }
  for (const int bucket : stale_) is_stale_[bucket] = 0;
  stale_.clear();
  tree_.undo();
  overhead_ = committed_overhead_;
}

void Timeline::rebalance() {
  std::vector<RunId> order;
  order.reserve(size_);
  for (std::vector<RunId>& bucket : buckets_) {
    order.insert(order.end(), bucket.begin(), bucket.end());
    bucket.clear();
  }
  const int wanted = std::max(std::min(size_, PeakTree::max_regions), size_ / steps_per_bucket);
  const auto count = static_cast<int>(std::bit_ceil(static_cast<unsigned>(wanted)));
  buckets_.resize(count);
  for (std::int64_t step = 0; step < size_; ++step) {
    buckets_[step * count / size_].push_back(order[step]);
  }
  stale_.clear();
  is_stale_.assign(count, 0);
  tree_.reset(count);
  for (int bucket = 0; bucket < count; ++bucket) renumber(bucket, 0);

  overhead_ = 0;  // summed afresh, so that rounding errors do not pile up
  for (const OpId op : repeated_) overhead_ += problem_->ops[op].cost * (runs_of_[op].size() - 1);
  commit();
}

RunId Timeline::attach(OpId id, Place before) {
  if (spare_runs_.empty()) {
    spare_runs_.push_back(static_cast<RunId>(runs_.size()));
    runs_.emplace_back();
  }
  const RunId run = spare_runs_.back();
  spare_runs_.pop_back();
  const Problem::Op& op = problem_->ops[id];
  runs_[run] = {id, before, {op.output_bytes, op.output_bytes + op.workspace}};
  std::vector<RunId>& bucket = buckets_[bucket_of(before)];
  bucket.insert(bucket.begin() + index_of(before), run);
  renumber(bucket_of(before), index_of(before));

  std::vector<RunId>& runs = runs_of_[id];
  runs.insert(std::ranges::find_if(runs, [&](RunId other) { return place(other) > before; }), run);
  if (runs.size() > 1) overhead_ += op.cost;
  if (runs.size() == 2) {
    repeated_index_[id] = static_cast<int>(repeated_.size());
    repeated_.push_back(id);
  }
  for (const Input& input : op.inputs) link(input.tensor, {run, false, input.reused});
  for (const TensorId output : op.outputs) link(output, {run, true, 0});
  ++size_;
  work_ += 2 + std::ssize(op.inputs) + std::ssize(op.outputs);
  return run;
}

void Timeline::detach(RunId run) {
  const OpId id = op(run);
  const Problem::Op& op = problem_->ops[id];
  for (const Input& input : op.inputs) unlink(input.tensor, run);
  for (const TensorId output : op.outputs) unlink(output, run);
  std::vector<RunId>& runs = runs_of_[id];
  runs.erase(std::ranges::find(runs, run));
  if (!runs.empty()) overhead_ -= op.cost;
  if (runs.size() == 1) {
    repeated_index_[repeated_.back()] = repeated_index_[id];
    repeated_[repeated_index_[id]] = repeated_.back();
    repeated_.pop_back();
  }

  const Place at = place(run);
  std::vector<RunId>& bucket = buckets_[bucket_of(at)];
  bucket.erase(bucket.begin() + index_of(at));
  renumber(bucket_of(at), index_of(at));
  spare_runs_.push_back(run);
  --size_;
  work_ += 2 + std::ssize(op.inputs) + std::ssize(op.outputs);
}

void Timeline::link(TensorId tensor, const Use& use) {
  std::vector<Use>& uses = uses_of_[tensor];
  const Bytes bytes = problem_->tensors[tensor].bytes;
  const int next = next_use(tensor, place(use.run));
  const bool frees = !held_until(tensor, next);
  if (frees) charge_free(use, bytes, 1);
  if (next > 0 && frees != use.writes) charge_free(uses[next - 1], bytes, use.writes ? 1 : -1);
  uses.insert(uses.begin() + next, use);
}

void Timeline::unlink(TensorId tensor, RunId run) {
  std::vector<Use>& uses = uses_of_[tensor];
  const int at = next_use(tensor, place(run));
  const bool wrote = uses[at].writes;
  uses.erase(uses.begin() + at);
  if (at > 0 && held_until(tensor, at) == wrote) {
    charge_free(uses[at - 1], problem_->tensors[tensor].bytes, wrote ? -1 : 1);
  }
}

// Records that a use frees its copy. A sign of -1 takes that back.
void Timeline::charge_free(const Use& use, Bytes bytes, int sign) {
  Run& run = runs_[use.run];
  run.memory.change -= sign * bytes;
  run.memory.peak -= sign * use.reused;
  mark_stale(bucket_of(run.place));
}

void Timeline::renumber(int bucket, int from) {
  const std::vector<RunId>& runs = buckets_[bucket];
  for (int index = from; index < std::ssize(runs); ++index) {
    runs_[runs[index]].place = make_place(bucket, index);
  }
  mark_stale(bucket);
  work_ += (std::ssize(runs) - from) / steps_per_bucket;
}

void Timeline::mark_stale(int bucket) {
  if (is_stale_[bucket] != 0) return;
  is_stale_[bucket] = 1;
  stale_.push_back(bucket);
}

}  // namespace remate
