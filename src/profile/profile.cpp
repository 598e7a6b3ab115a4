#include "profile/profile.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "graph/limits.hpp"
#include "graph/text.hpp"
#include "report/occupancy.hpp"

namespace remate {
namespace {

constexpr std::size_t recomputed = profile_phases.size() - 1;
constexpr double longest_op_seconds = 1e6;

std::size_t phase_index(const OpRecord& record) {
  return std::ranges::find(profile_phases, record.phase) - profile_phases.begin();
}

// The front ends put the loss's ops in a layer of that name.
std::string_view phase_of(const Op& op) {
  if (op.phase == Phase::backward) return "backward";
  if (op.phase == Phase::update) return "update";
  const std::string_view layer = layer_of(op);
  return layer.substr(0, layer.find('/')) == "loss" ? "loss" : "forward";
}

void check_record(const OpRecord& record, std::size_t sample_count, Bytes most_bytes) {
  const auto fail = [&](const std::string& fault) {
    throw InputError(fmt::format("the record of op {} {}", quote(record.name), fault));
  };
  if (phase_index(record) >= recomputed) {
    fail("has phase " + quote(record.phase) + ", not forward, loss, backward or update");
  }
  if (record.seconds.empty()) fail("has no times");
  if (record.seconds.size() != sample_count) {
    fail(fmt::format("has {} times, and the first has {}", record.seconds.size(), sample_count));
  }
  for (const double time : record.seconds) {
    if (!(time >= 0 && time < longest_op_seconds)) fail(fmt::format("has a time of {}", time));
  }
  for (const Bytes bytes : {record.output_bytes, record.workspace, record.memory_bytes}) {
    if (bytes < 0 || bytes > most_bytes) fail(fmt::format("has a size of {} bytes", bytes));
  }
}

double mean_of(const std::vector<double>& samples) {
  return std::accumulate(samples.begin(), samples.end(), 0.0) / samples.size();
}

// Times are summed within each timed step first, since ops of one step do not vary independently.
template <typename Key>
std::vector<ProfileRow> roll_up(const Profile& profile, const Key& key_of) {
  std::vector<ProfileRow> rows;
  std::vector<std::vector<double>> sums;
  std::unordered_map<std::string_view, std::size_t> places;
  for (std::size_t at = 0; at < profile.records.size(); ++at) {
    const OpRecord& record = profile.records[at];
    const std::size_t phase = profile.is_repeat[at] ? recomputed : phase_index(record);
    const auto [place, is_new] = places.try_emplace(key_of(record, phase), rows.size());
    if (is_new) {
      rows.push_back({std::string(place->first)});
      sums.emplace_back(record.seconds.size());
    }
    ProfileRow& row = rows[place->second];
    ++row.runs;
    row.phase_seconds.at(phase) += mean_of(record.seconds);
    if (phase != recomputed) row.output_bytes += record.output_bytes;
    row.workspace = std::max(row.workspace, record.workspace);
    std::vector<double>& sum = sums[place->second];
    std::ranges::transform(sum, record.seconds, sum.begin(), std::plus());
  }
  for (std::size_t at = 0; at < rows.size(); ++at) {
    const double mean = rows[at].seconds = mean_of(sums[at]);
    double squares = 0;
    for (const double sum : sums[at]) squares += (sum - mean) * (sum - mean);
    rows[at].deviation = std::sqrt(squares / std::max<std::size_t>(1, sums[at].size() - 1));
  }
  return rows;
}

}  // namespace

std::optional<double> Profile::samples_per_second() const {
  if (!batch_size || total.seconds == 0) return std::nullopt;
  return *batch_size / total.seconds;
}

Bytes Profile::peak_bytes() const {
  return std::ranges::max_element(records, {}, &OpRecord::memory_bytes)->memory_bytes;
}

Profile make_profile(std::string name, std::vector<OpRecord> records,
                     std::optional<std::int64_t> batch_size) {
  if (records.empty()) throw InputError("there is nothing to profile: no op ran");
  if (batch_size && *batch_size < 1) {
    throw InputError(fmt::format("the batch size must be 1 or more, not {}", *batch_size));
  }
  Profile profile{std::move(name), batch_size, std::move(records)};
  std::unordered_set<std::string_view> seen;
  for (const OpRecord& record : profile.records) {
    check_record(record, profile.records.front().seconds.size(),
                 max_total_bytes / std::ssize(profile.records));
    profile.is_repeat.push_back(!seen.insert(record.name).second);
  }
  using Name = std::string_view;
  profile.total = roll_up(profile, [](const OpRecord&, std::size_t) { return Name("step"); })[0];
  profile.ops = roll_up(profile, [](const OpRecord& op, std::size_t) { return Name(op.name); });
  profile.layers = roll_up(profile, [](const OpRecord& op, std::size_t) { return Name(op.layer); });
  profile.phases =
      roll_up(profile, [](const OpRecord&, std::size_t phase) { return profile_phases.at(phase); });
  std::ranges::sort(profile.phases, {}, [](const ProfileRow& row) {
    return std::ranges::find(profile_phases, row.name);
  });
  return profile;
}

std::vector<OpRecord> plan_records(const Graph& graph, const Plan& plan,
                                   const std::vector<std::vector<double>>& runs,
                                   const std::vector<Bytes>& memory_bytes) {
  const auto check_length = [&](std::size_t length) {
    if (length == plan.steps.size()) return;
    throw InputError(
        fmt::format("there are {} readings for a plan of {} steps", length, plan.steps.size()));
  };
  check_length(memory_bytes.size());
  for (const std::vector<double>& run : runs) check_length(run.size());
  std::vector<OpRecord> records;
  for (std::size_t step = 0; step < plan.steps.size(); ++step) {
    const Op& op = graph.ops.at(plan.steps[step]);
    OpRecord& record = records.emplace_back(OpRecord{op.name,
                                                     op.kind,
                                                     std::string(layer_of(op)),
                                                     std::string(phase_of(op)),
                                                     {},
                                                     output_bytes(graph, op),
                                                     op.workspace,
                                                     memory_bytes[step]});
    for (const std::vector<double>& run : runs) record.seconds.push_back(run[step]);
  }
  return records;
}

std::vector<ProfileRow> top_rows(std::vector<ProfileRow> rows, const Ranking& ranking) {
  const auto bytes_of = [](const ProfileRow& row) { return row.output_bytes + row.workspace; };
  std::erase_if(rows, [&](const ProfileRow& row) {
    return row.seconds < ranking.min_seconds || bytes_of(row) < ranking.min_bytes;
  });
  std::ranges::stable_sort(rows, std::greater(), [&](const ProfileRow& row) {
    return ranking.by_memory ? static_cast<double>(bytes_of(row)) : row.seconds;
  });
  rows.resize(std::min(rows.size(), ranking.count));
  return rows;
}

Graph with_measured_costs(Graph graph, const Profile& profile) {
  std::unordered_map<std::string_view, std::vector<double>> times;
  for (const OpRecord& record : profile.records) {
    std::vector<double>& samples = times[record.name];
    samples.insert(samples.end(), record.seconds.begin(), record.seconds.end());
  }
  double before = 0;
  double after = 0;
  std::vector<Op*> unmeasured;
  for (Op& op : graph.ops) {
    const auto found = times.find(op.name);
    if (found == times.end()) {
      unmeasured.push_back(&op);
      continue;
    }
    std::vector<double>& samples = found->second;
    std::ranges::sort(samples);
    before += op.cost;
    after += op.cost = (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
  }
  if (2 * unmeasured.size() > graph.ops.size()) {
    throw InputError(
        fmt::format("the profile is of another step: it lacks {} of {} ops, such as {}",
                    unmeasured.size(), graph.ops.size(), quote(unmeasured[0]->name)));
  }
  for (Op* op : unmeasured) op->cost = before > 0 ? op->cost * after / before : 0;
  graph.cost_unit = CostUnit::seconds;
  return graph;
}

}  // namespace remate
