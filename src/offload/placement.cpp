#include "offload/placement.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <queue>
#include <tuple>

#include "graph/structure.hpp"

namespace remate {
namespace {

// A slot is the steps from one boundary to the next. Slot n is slot 0 of the next training step.
using Slot = std::int64_t;

// The windows to try, as multiples of `typical_size`. A wider one hides more waits, but moves more.
constexpr std::array window_sizes{0.0, 1.0, 2.0, 4.0, 8.0, 16.0};

struct Gap {
  TensorId tensor = 0;
  Bytes bytes = 0;
  Slot first = 0;
  Slot end = 0;
  double store_seconds = 0;
  double worth = 0;
  bool is_unused = false;  // no op needs the tensor, so it is never loaded
};

class Gaps {
 public:
  Gaps(const Graph& graph, std::span<const OpId> steps, const MoveRules& rules)
      : starts(rules.boundaries), graph_(graph), rules_(rules) {
    if (starts.empty()) {
      starts.resize(steps.size());
      std::iota(starts.begin(), starts.end(), 0);
    }
    count = std::ssize(starts);
    starts.push_back(std::ssize(steps));
    measure_slots(steps);
    find_gaps(steps);
  }

  Slot count = 0;
  std::vector<Step> starts;
  std::vector<Bytes> memory;  // each slot's peak, with no moves
  std::vector<double> time;   // at each slot's start, over two training steps
  std::vector<Gap> all;

 private:
  struct Uses {
    Slot first = -1;
    Slot latest = -1;
    bool has_written = false;
  };

  void measure_slots(std::span<const OpId> steps) {
    const std::vector<Bytes> by_step = simulate(graph_, steps).memory;
    time.assign(2 * count + 1, 0);
    for (Slot slot = 0; slot < count; ++slot) {
      memory.push_back(0);
      time[slot + 1] = time[slot];
      for (Step step = starts[slot]; step < starts[slot + 1]; ++step) {
        memory.back() = std::max(memory.back(), by_step[step]);
        time[slot + 1] += graph_.ops[steps[step]].cost;
      }
    }
    for (Slot slot = 1; slot <= count; ++slot) time[count + slot] = time[count] + time[slot];
  }

  void add_gap(TensorId id, const Uses& uses, Slot end) {
    Slot first = uses.latest + 1;
    if (const auto found = rules_.earliest.find(id); found != rules_.earliest.end()) {
      first = std::max(first, std::ranges::lower_bound(starts, found->second) - starts.begin());
    }
    const Bytes bytes = graph_.tensors[id].bytes;
    if (first >= end || bytes == 0) return;
    const Bandwidth& rates = *graph_.bandwidth;
    const double store_seconds = bytes / (uses.has_written ? rates.store : rates.release);
    // Each slot adds a little to a gap's length, since its ops may cost nothing.
    const double length = time[end] - time[first] + 1e-12 * (end - first);
    const bool is_copied = uses.has_written && producer_[id] != no_op;
    const double exposed = 2 * rates.latency + (is_copied ? bytes * rates.copy_cost : 0);
    const double worth = length * bytes / (exposed + (store_seconds + bytes / rates.load) / 2);
    const bool is_unused = uses.latest < 0;
    all.push_back({id, bytes, first, end, store_seconds,
                   is_unused ? std::numeric_limits<double>::max() : worth, is_unused});
  }

  void find_gaps(std::span<const OpId> steps) {
    std::vector<Uses> uses(graph_.tensors.size());
    const auto use = [&](TensorId id, Slot slot, bool writes) {
      if (!graph_.tensors[id].movable) return;
      Uses& own = uses[id];
      if (own.latest >= 0) add_gap(id, own, slot);
      own = {own.first < 0 ? slot : own.first, slot,
             writes || (own.has_written && slot <= own.latest + 1)};
    };
    for (Slot slot = 0; slot < count; ++slot) {
      for (Step step = starts[slot]; step < starts[slot + 1]; ++step) {
        const Op& op = graph_.ops[steps[step]];
        for (const TensorId id : op.inputs) use(id, slot, false);
        for (const TensorId id : op.overwrites) use(id, slot, true);
        for (const TensorId id : op.outputs) uses[id] = {slot, slot, true};
      }
    }
    for (const TensorId id : graph_.outputs) {
      if (producer_[id] != no_op) use(id, count - 1, false);
    }
    for (TensorId id = 0; id < std::ssize(uses); ++id) {
      if (producer_[id] != no_op || !graph_.tensors[id].movable) continue;
      add_gap(id, uses[id], count + std::max<Slot>(0, uses[id].first));
    }
  }

  const Graph& graph_;
  const MoveRules& rules_;
  std::vector<OpId> producer_ = producers(graph_);
};

class Placement {
 public:
  Placement(const Gaps& gaps, Bytes budget, Bytes window) : gaps_(gaps), memory_(gaps.memory) {
    take_gaps(budget - window);
    give_back(budget - window);
    free_late(budget - window / 2);
    load_early(budget);
    give_back(budget);
  }

  Offloading moves() const {
    const Slot count = gaps_.count;
    Offloading result;
    std::vector<std::pair<Move, Slot>> moves;
    for (const auto& [gap, free_at, load_at] : taken_) {
      if (free_at >= load_at) continue;
      if (gap->is_unused || (free_at <= count && count <= load_at)) {
        result.away.push_back(gap->tensor);
      }
      if (gap->is_unused) continue;
      // No transfer may cross the end of a training step, so a store that would is put in the next.
      const Slot lap = free_at > count ? count : 0;
      const Slot load = load_at % count;
      const auto add = [&moves, this, own = gap](Move::Kind kind, Slot slot, Slot urgency) {
        moves.push_back({{kind, own->tensor, gaps_.starts[slot]}, urgency});
      };
      add(Move::Kind::store, std::max<Slot>(0, gap->first - lap), free_at - lap);
      add(Move::Kind::free, free_at - lap, 0);
      add(Move::Kind::load, load, gap->end - load_at);
    }
    std::ranges::stable_sort(moves, {}, [](const auto& each) {
      return std::tuple(each.first.step, each.first.kind, each.second);
    });
    for (const auto& [move, urgency] : moves) result.moves.push_back(move);
    std::ranges::sort(result.away);
    return result;
  }

 private:
  // The tensor is away from `free_at` to just before `load_at`.
  struct Taken {
    const Gap* gap = nullptr;
    Slot free_at = 0;
    Slot load_at = 0;
  };

  // The memory of a range of slots, split into the part in this training step and that in the next.
  std::array<std::span<Bytes>, 2> memory_of(Slot first, Slot end) {
    const Slot count = gaps_.count;
    const auto part = [&](Slot from, Slot to) {
      return from < to ? std::span(memory_).subspan(from, to - from) : std::span<Bytes>();
    };
    return {part(first, std::min(end, count)), part(std::max<Slot>(0, first - count), end - count)};
  }

  void add(Slot first, Slot end, Bytes bytes) {
    for (const std::span<Bytes> part : memory_of(first, end)) {
      for (Bytes& each : part) each += bytes;
    }
  }

  bool add_within(Slot first, Slot end, Bytes bytes, Bytes limit) {
    for (const std::span<Bytes> part : memory_of(first, end)) {
      if (std::ranges::any_of(part, [&](Bytes each) { return each + bytes > limit; })) return false;
    }
    add(first, end, bytes);
    return true;
  }

  void take_gaps(Bytes limit) {
    const Slot count = gaps_.count;
    struct Open {
      double worth = 0;
      std::size_t gap = 0;
      Slot end = 0;
      bool operator<(const Open& other) const {
        return std::tie(worth, gap) < std::tie(other.worth, other.gap);
      }
    };
    std::vector<std::vector<Open>> opening(count + 1);
    for (std::size_t at = 0; at < gaps_.all.size(); ++at) {
      const Gap& gap = gaps_.all[at];
      opening[gap.first].push_back({gap.worth, at, gap.end});
      if (gap.end > count) opening.front().push_back({gap.worth, at, gap.end - count});
    }
    std::vector<bool> is_taken(gaps_.all.size());
    std::priority_queue<Open> open;
    for (Slot slot = 0; slot < count; ++slot) {
      for (const Open& each : opening[slot]) open.push(each);
      for (; memory_[slot] > limit && !open.empty(); open.pop()) {
        if (open.top().end <= slot || is_taken[open.top().gap]) continue;
        is_taken[open.top().gap] = true;
        const Gap& gap = gaps_.all[open.top().gap];
        taken_.push_back({&gap, gap.first, gap.end});
        add(gap.first, gap.end, -gap.bytes);
      }
    }
  }

  // A gap that was taken later may have made an earlier one needless.
  void give_back(Bytes limit) {
    std::ranges::stable_sort(taken_, {}, [](const Taken& each) { return each.gap->worth; });
    for (auto& [gap, free_at, load_at] : taken_) {
      if (add_within(free_at, load_at, gap->bytes, limit)) free_at = load_at;
    }
    std::erase_if(taken_, [](const Taken& each) { return each.free_at >= each.load_at; });
  }

  void free_late(Bytes limit) {
    std::ranges::stable_sort(taken_, {}, &Taken::free_at);
    double queue_end = 0;
    for (auto& [gap, free_at, load_at] : taken_) {
      if (gap->is_unused) continue;
      // A real transfer may well take longer than the measured one.
      queue_end = std::max(queue_end, gaps_.time[free_at]) + 1.5 * gap->store_seconds;
      // A store that would still be under way at the step's end would start over.
      const Slot last = free_at < gaps_.count ? std::min(load_at, gaps_.count) : load_at;
      while (free_at < last && gaps_.time[free_at] < queue_end &&
             add_within(free_at, free_at + 1, gap->bytes, limit)) {
        ++free_at;
      }
    }
  }

  void load_early(Bytes limit) {
    const auto need = [&](const Taken& each) { return each.load_at % gaps_.count; };
    std::ranges::stable_sort(taken_, {}, need);
    for (auto& [gap, free_at, load_at] : taken_) {
      while (!gap->is_unused && load_at > free_at &&
             add_within(load_at - 1, load_at, gap->bytes, limit)) {
        --load_at;
      }
    }
  }

  const Gaps& gaps_;
  std::vector<Bytes> memory_;
  std::vector<Taken> taken_;
};

// The mean size of the gaps' tensors, weighted by their bytes.
double typical_size(const std::vector<Gap>& gaps) {
  double total = 1, weighted = 0;
  for (const Gap& gap : gaps) {
    total += gap.bytes;
    weighted += 1.0 * gap.bytes * gap.bytes;
  }
  return weighted / total;
}

}  // namespace

Offloading place_moves(const Graph& graph, std::span<const OpId> steps, Bytes budget,
                       const MoveRules& rules) {
  if (!graph.bandwidth || steps.empty()) return {};
  const Gaps gaps(graph, steps, rules);
  if (std::ranges::max(gaps.memory) <= budget) return {};
  Offloading best;
  double least_cost = std::numeric_limits<double>::infinity();
  for (const double size : window_sizes) {
    const auto window = static_cast<Bytes>(std::min(1.0 * budget, size * typical_size(gaps.all)));
    Offloading found = Placement(gaps, budget, window).moves();
    const Simulation simulation = simulate(graph, steps, found);
    if (simulation.peak_bytes > budget) return found;
    if (simulation.cost < least_cost) {
      least_cost = simulation.cost;
      best = std::move(found);
    }
  }
  return best;
}

Plan plan_with_moves(const Graph& graph, std::vector<OpId> steps, Bytes budget,
                     const MoveRules& rules) {
  Plan plan{.solver = "auto", .offloading = place_moves(graph, steps, budget, rules)};
  plan.steps = std::move(steps);
  return verify(graph, plan);
}

}  // namespace remate
