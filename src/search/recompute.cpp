// The move that frees an idle tensor and makes it again. The producer's inputs must then be held in
// its stead or made again too, so the move inserts a whole chain: one op alone seldom gains.
#include <algorithm>
#include <limits>

#include "search/walk.hpp"

namespace remate {
namespace {

// Typical limits: each move draws its own, so that most are quick and a few go far.
constexpr int longest_chain = 64;
constexpr int longest_blind_chain = 8;
constexpr int most_candidates = 4;

// Places the chain as late as possible, or sometimes earlier, since it takes memory as it runs.
Place choose_place(Walk& walk, const Idle& idle, Place hot) {
  const Timeline& timeline = walk.timeline;
  const Problem& problem = timeline.problem();
  Place place = end_of(timeline, idle);
  const auto consider = [&](RunId run) {
    if (timeline.place(run) > hot) place = std::min(place, timeline.place(run));
  };
  for (const Precedence rule : problem.ops[problem.tensors[idle.tensor].producer].later) {
    if (rule.kind == Precedence::Kind::every_run) consider(timeline.runs_of(rule.op).front());
  }
  if (walk.random.chance(0.15)) consider(timeline.run_near(place, -walk.random.scale(16)));
  return place;
}

// Grows a chain back from an idle tensor, and keeps the length at which it gains most.
class ChainBuilder {
 public:
  ChainBuilder(Walk& walk, const Score& now, Place hot, const Idle& idle)
      : walk_(walk),
        timeline_(walk.timeline),
        problem_(timeline_.problem()),
        now_(now),
        hot_(hot),
        at_(choose_place(walk, idle, hot)),
        producer_(problem_.tensors[idle.tensor].producer),
        chain_(walk.chain) {
    const PeakTree& profile = timeline_.profile();
    const Use& last = timeline_.uses_of(idle.tensor)[idle.next - 1];
    first_region_ = profile.region_of(Timeline::bucket_of(timeline_.place(last.run)));
    last_region_ = profile.region_of(Timeline::bucket_of(at_));
    chain_.place = at_;
    chain_.ops.clear();
    chain_.takes_later_runs = walk.random.chance(0.7);
    chain_.estimate = std::numeric_limits<double>::infinity();
    walk.frontier.clear();
    walk.marked_ops.clear();
    walk.marked_tensors.clear();
  }

  // Leaves the result in walk.chain, if its estimate is below `limit`.
  bool build(double limit) {
    if (!can_repeat(timeline_, producer_, at_)) return false;
    add(producer_);
    const double most = relief(freed_);
    std::size_t best_length = 0;
    for (int room = 2 * walk_.random.scale(longest_chain); cost_ - most < limit; --room) {
      note_rate(freed_ - held_);
      const double estimate = cost_ - relief(freed_ - held_);
      if (estimate < limit) {
        limit = chain_.estimate = estimate;
        best_length = chain_.ops.size();
      }
      if (room == 0 || !extend()) break;
    }
    if (cost_ - most >= limit) note_rate(freed_);  // a longer chain can do no better than this
    chain_.ops.resize(best_length);
    return best_length > 0;
  }

  // Leaves a chain of any length in walk.chain.
  bool build_blindly() {
    if (!can_repeat(timeline_, producer_, at_)) return false;
    add(producer_);
    for (int room = walk_.random.scale(longest_blind_chain) - 1; room > 0 && extend();) --room;
    return true;
  }

  // The lowest cost per byte freed among the chains that `build` tried.
  double rate() const { return rate_; }

 private:
  void note_rate(Bytes bytes) {
    if (bytes > 0) rate_ = std::min(rate_, cost_ / static_cast<double>(bytes));
  }

  double relief(Bytes bytes) const {
    return walk_.objective.relief(now_, first_region_, last_region_, static_cast<double>(bytes));
  }

  // A repeat is free if it replaces a later run, or an earlier one that nothing else reads.
  double added_cost(OpId id) const {
    const Problem::Op& op = problem_.ops[id];
    if (chain_.takes_later_runs && timeline_.place(timeline_.runs_of(id).back()) >= at_) return 0;
    const bool unread = std::ranges::all_of(op.outputs, [&](TensorId output) {
      const std::vector<Use>& uses = timeline_.uses_of(output);
      const Use& last = uses[timeline_.next_use(output, at_) - 1];
      return last.writes;
    });
    return unread ? 0 : op.cost;
  }

  void add(OpId id) {
    const Problem::Op& op = problem_.ops[id];
    timeline_.add_work(2 + static_cast<int>(op.inputs.size()));
    chain_.ops.push_back(id);
    walk_.marked_ops.insert(id);
    cost_ += added_cost(id);
    for (const TensorId output : op.outputs) {
      const std::optional<Idle> idle = idle_at(timeline_, output, hot_);
      if (idle && end_of(timeline_, *idle) >= at_) freed_ += problem_.tensors[output].bytes;
      if (std::erase(walk_.frontier, output) > 0) held_ -= problem_.tensors[output].bytes;
    }
    for (const Input& input : op.inputs) {
      if (!needs_holding(input.tensor) || !walk_.marked_tensors.insert(input.tensor)) continue;
      walk_.frontier.push_back(input.tensor);
      held_ += problem_.tensors[input.tensor].bytes;
    }
  }

  // Whether a read by the chain would newly keep the tensor alive across the hot place.
  bool needs_holding(TensorId tensor) const {
    if (walk_.marked_ops.contains(problem_.tensors[tensor].producer)) return false;
    const int next = timeline_.next_use(tensor, at_);
    return !timeline_.held_until(tensor, next) &&
           timeline_.place(timeline_.uses_of(tensor)[next - 1].run) < hot_;
  }

  // Adds the producer of one of the largest tensors that the chain would hold.
  bool extend() {
    OpId best = -1;
    double best_size = 0;
    for (const TensorId id : walk_.frontier) {
      const Problem::Tensor& tensor = problem_.tensors[id];
      const double size = static_cast<double>(tensor.bytes) * walk_.random.fraction();
      if (size <= best_size || !can_repeat(timeline_, tensor.producer, at_)) continue;
      best = tensor.producer;
      best_size = size;
    }
    if (best >= 0) add(best);
    return best >= 0;
  }

  Walk& walk_;
  Timeline& timeline_;
  const Problem& problem_;
  const Score& now_;
  Place hot_;
  Place at_;
  OpId producer_;
  Chain& chain_;
  int first_region_ = 0;
  int last_region_ = 0;
  double cost_ = 0;
  double rate_ = any_rate;
  Bytes freed_ = 0;
  Bytes held_ = 0;
};

void insert_chain(Walk& walk, Chain& chain) {
  Timeline& timeline = walk.timeline;
  walk.last_op = chain.ops.front();
  std::ranges::sort(chain.ops);
  Place at = chain.place;
  walk.last_edit = at;
  walk.group.clear();
  for (const OpId op : chain.ops) walk.group.push_back(timeline.insert(op, at++));
  for (const RunId run : walk.group) {
    const std::vector<RunId>& runs = timeline.runs_of(timeline.op(run));
    const auto found = std::ranges::find(runs, run);
    walk.suspects.push_back(found[-1]);
    if (found + 1 == runs.end() || !chain.takes_later_runs) continue;
    suspect_sources(walk, found[1]);
    timeline.erase(found[1]);
  }
  prune(walk);
}

}  // namespace

bool recompute(Walk& walk, const Score& now, double ceiling) {
  const Place hot = walk.objective.hot_place(walk.timeline, now, walk.random);
  double limit = ceiling - now.energy;
  bool found = false;
  // Rates go stale as the schedule changes, so some moves ignore them.
  const double dearest =
      walk.random.chance(0.8) ? walk.objective.relief(now, 0, PeakTree::max_regions, 1) : any_rate;
  for (int tries = walk.random.scale(most_candidates); tries > 0; --tries) {
    const std::optional<Idle> idle = find_idle(walk, hot, dearest);
    if (!idle) continue;
    ChainBuilder builder(walk, now, hot, *idle);
    const bool built = builder.build(limit);
    walk.rates[idle->tensor] = builder.rate();
    if (!built) continue;
    limit = walk.chain.estimate;
    std::swap(walk.chain, walk.best_chain);
    found = true;
  }
  if (found) insert_chain(walk, walk.best_chain);
  return found;
}

bool recompute_blindly(Walk& walk, const Score& now) {
  const Place hot = walk.objective.hot_place(walk.timeline, now, walk.random);
  const std::optional<Idle> idle = find_idle(walk, hot);
  if (!idle || !ChainBuilder(walk, now, hot, *idle).build_blindly()) return false;
  insert_chain(walk, walk.chain);
  return true;
}

}  // namespace remate
