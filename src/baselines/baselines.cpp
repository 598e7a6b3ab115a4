#include "baselines/baselines.hpp"

#include <algorithm>
#include <bit>
#include <cctype>
#include <cmath>
#include <set>

#include "baselines/names.hpp"
#include "baselines/revolve.hpp"
#include "graph/structure.hpp"

namespace remate {
namespace {

constexpr int segment_sizes = 32;

// Up to here revolve tries every number of snapshots: among unequal steps, more may take less room.
constexpr int few_snapshots = 24;

// A bottleneck is tiny if the median one is this many times as large.
constexpr Bytes tiny_factor = 16;

void enter_kept(const Subject& subject, Contest& contest,
                const std::function<std::vector<bool>()>& find_kept) {
  contest.enter([&](Limits limits) {
    return keep_tensors(subject.problem, subject.forward, find_kept(), limits);
  });
}

void enter_cuts(const Subject& subject, Contest& contest, const Cuts& cuts) {
  enter_kept(subject, contest, [&] { return kept_at(subject.problem, subject.forward, cuts); });
}

const Cuts& candidates_of(const Subject& subject) {
  return subject.options.candidates == Candidates::linear ? subject.forward.linear
                                                          : subject.forward.articulation;
}

// Splits the candidates into about `segments` equal runs, and returns the cuts between the runs.
Cuts spaced_evenly(const Cuts& candidates, double segments) {
  const auto links = static_cast<double>(candidates.size() + 1);
  const auto stride = static_cast<std::size_t>(std::max(1.0, std::round(links / segments)));
  Cuts cuts;
  for (std::size_t at = stride - 1; at < candidates.size(); at += stride) {
    cuts.push_back(candidates[at]);
  }
  return cuts;
}

// For each op, the bytes that it and those before it make.
std::vector<Bytes> bytes_made(const Subject& subject) {
  std::vector<Bytes> made;
  made.reserve(subject.forward.end);
  Bytes total = 0;
  for (OpId op = 0; op < subject.forward.end; ++op) {
    made.push_back(total += subject.problem.ops[op].output_bytes);
  }
  return made;
}

Cuts greedy_cuts(const Cuts& candidates, const std::vector<Bytes>& made, Bytes segment_bytes) {
  Cuts cuts;
  for (const OpId op : candidates) {
    if (made[op] - (cuts.empty() ? 0 : made[cuts.back()]) > segment_bytes) cuts.push_back(op);
  }
  return cuts;
}

// Kinds are TensorFlow's op types and ATen's op names.
bool is_product(const Op& op) {
  std::string kind = op.kind.empty() ? op.name : op.kind;
  for (char& letter : kind) letter = std::tolower(static_cast<unsigned char>(letter));
  const auto mentions = [&](const char* word) { return kind.find(word) != std::string::npos; };
  return (mentions("conv") && !mentions("convert")) || kind.ends_with("mm") || kind == "linear" ||
         kind.ends_with(".linear") || mentions("matmul") || mentions("einsum") ||
         mentions("scaled_dot_product");
}

}  // namespace

void enter_chen_sqrt(const Subject& subject, Contest& contest) {
  const Cuts& candidates = candidates_of(subject);
  enter_cuts(subject, contest, spaced_evenly(candidates, std::sqrt(candidates.size() + 1)));
}

void enter_chen_greedy(const Subject& subject, Contest& contest) {
  const Cuts& candidates = candidates_of(subject);
  const std::vector<Bytes> made = bytes_made(subject);
  if (const std::optional<Bytes> given = subject.options.segment_bytes) {
    return enter_cuts(subject, contest, greedy_cuts(candidates, made, *given));
  }
  enter_cuts(subject, contest, candidates);
  if (candidates.empty()) return;
  // Try segment sizes in equal ratios, from half the mean gap between candidates to the whole pass.
  std::set<Cuts> tried{candidates};
  const auto most_segments = static_cast<double>(2 * candidates.size());
  for (int size = 1; size <= segment_sizes; ++size) {
    const double segments = std::pow(most_segments, 1 - static_cast<double>(size) / segment_sizes);
    const auto bytes = static_cast<Bytes>(static_cast<double>(made.back()) / segments);
    const auto [cuts, is_new] = tried.insert(greedy_cuts(candidates, made, bytes));
    if (is_new) enter_cuts(subject, contest, *cuts);
  }
}

void enter_revolve(const Subject& subject, Contest& contest) {
  const auto enter = [&](int snapshots) {
    return contest.enter([&](Limits limits) {
      return revolve(subject.problem, subject.forward, snapshots, limits);
    });
  };
  const int cuts = static_cast<int>(subject.forward.articulation.size());
  if (subject.options.snapshots || !contest.has_budget()) {
    const int logarithm = std::max<int>(1, std::bit_width(static_cast<unsigned>(cuts)));
    enter(std::min(subject.options.snapshots.value_or(logarithm), cuts + 1));
    return;
  }
  for (int low = few_snapshots + 1, high = cuts; low <= high;) {
    const int snapshots = (low + high) / 2;
    if (enter(snapshots) == Contest::Verdict::over_budget) {
      high = snapshots - 1;
    } else {
      low = snapshots + 1;
    }
  }
  for (int snapshots = std::clamp(cuts, 1, few_snapshots); snapshots > 0; --snapshots) {
    enter(snapshots);
  }
}

void enter_keep_all(const Subject& subject, Contest& contest) {
  contest.enter([&](Limits) { return plain_steps(subject.graph); });
}

void enter_keep_none(const Subject& subject, Contest& contest) {
  contest.enter(
      [&](Limits limits) { return keep_nothing(subject.problem, subject.forward, limits); });
}

void enter_speed(const Subject& subject, Contest& contest) {
  enter_kept(subject, contest, [&] {
    std::vector<bool> kept(subject.graph.tensors.size());
    for (const Op& op : std::span(subject.graph.ops).first(subject.forward.end)) {
      if (!is_product(op)) continue;
      for (const TensorId output : op.outputs) kept[output] = true;
    }
    return kept;
  });
}

void enter_memory(const Subject& subject, Contest& contest) {
  Cuts bottlenecks = subject.forward.articulation;
  const auto bytes = [&](OpId op) { return subject.problem.ops[op].output_bytes; };
  if (!bottlenecks.empty()) {
    Cuts by_size = bottlenecks;
    std::ranges::sort(by_size, {}, bytes);
    const Bytes least = bytes(by_size[by_size.size() / 2]) / tiny_factor;
    std::erase_if(bottlenecks, [&](OpId op) { return bytes(op) < least; });
  }
  enter_cuts(subject, contest,
             spaced_evenly(bottlenecks, std::sqrt(subject.forward.linear.size() + 1)));
}

void enter_keep_list(const Subject& subject, Contest& contest) {
  enter_kept(subject, contest, [&] { return tensors_named(subject.graph, subject.options.keep); });
}

void enter_every_baseline(const Subject& subject, Contest& contest) {
  const auto enter = [&](std::initializer_list<Baseline> baselines, Candidates candidates) {
    const PlanOptions options{.candidates = candidates};
    for (const Baseline baseline : baselines) {
      baseline({subject.graph, subject.problem, subject.forward, options}, contest);
    }
  };
  enter({enter_speed, enter_memory, enter_chen_sqrt, enter_chen_greedy}, Candidates::articulation);
  enter({enter_chen_sqrt, enter_chen_greedy}, Candidates::linear);
  enter({enter_revolve, enter_keep_none}, Candidates::articulation);
}

}  // namespace remate
