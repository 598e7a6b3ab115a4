#include "profile/output.hpp"

#include <fmt/format.h>

#include <numeric>

#include "graph/text.hpp"
#include "report/table.hpp"
#include "trace/writer.hpp"

namespace remate {
namespace {

std::string title_of(const Profile& profile) {
  return profile.name.empty() ? "Remate profile" : "Remate profile of " + quote(profile.name);
}

// Layers also get a column for each phase.
std::string rows_table(const Profile& profile, const std::string& title,
                       const std::vector<ProfileRow>& rows, bool split) {
  if (rows.empty()) return "";
  constexpr std::string_view line = "\n  {:>9}  {:>9}  {:>6}{}  {:>10}  {:>10}  {}";
  const auto phase_cells = [&](const auto& cell) {
    std::string cells;
    for (std::size_t phase = 0; split && phase < profile_phases.size(); ++phase) {
      if (profile.total.phase_seconds.at(phase) > 0) cells += fmt::format("  {:>10}", cell(phase));
    }
    return cells;
  };
  const std::string headings = phase_cells([](std::size_t at) { return profile_phases.at(at); });
  std::string table = "\n" + title;
  table +=
      fmt::format(line, "time", "deviation", "share", headings, "outputs", "workspace", "name");
  for (const ProfileRow& row : rows) {
    table += fmt::format(
        line, format_seconds(row.seconds), format_seconds(row.deviation),
        format_share(row.seconds, profile.total.seconds),
        phase_cells([&](std::size_t at) { return format_seconds(row.phase_seconds.at(at)); }),
        format_bytes(row.output_bytes), format_bytes(row.workspace), layer_label(row.name));
  }
  return table;
}

}  // namespace

std::string profile_table(const Profile& profile, const Ranking& ranking) {
  const ProfileRow& total = profile.total;
  std::vector<TableRow> totals{
      {"time", fmt::format("{} +- {} over {} steps", format_seconds(total.seconds),
                           format_seconds(total.deviation), profile.records[0].seconds.size())},
      {"ops",
       fmt::format("{}, and {} repeats", profile.ops.size(), total.runs - profile.ops.size())}};
  if (const std::optional<double> rate = profile.samples_per_second()) {
    totals.emplace_back("speed", fmt::format("{:.1f} samples per second", *rate));
  }
  if (profile.peak_bytes() > 0) totals.emplace_back("peak", format_bytes(profile.peak_bytes()));

  std::string text = format_table(title_of(profile), totals);
  text += rows_table(profile, "Phases", profile.phases, false);
  for (const bool by_memory : {false, true}) {
    Ranking each = ranking;
    each.by_memory = by_memory;
    const std::string order = by_memory ? " by memory" : " by time";
    if (profile.layers.size() > 1) {
      text += rows_table(profile, "Layers" + order, top_rows(profile.layers, each),
                         !by_memory && profile.phases.size() > 1);
    }
    text += rows_table(profile, "Ops" + order, top_rows(profile.ops, each), false);
  }
  return text;
}

std::string profile_trace(const Profile& profile) {
  std::vector<TracedRun> runs;
  for (std::size_t at = 0; at < profile.records.size(); ++at) {
    const OpRecord& op = profile.records[at];
    const double sum = std::accumulate(op.seconds.begin(), op.seconds.end(), 0.0);
    runs.push_back({op.name, op.kind, op.layer, op.phase, profile.is_repeat[at],
                    sum / op.seconds.size(), op.output_bytes, op.workspace, op.memory_bytes});
  }
  return trace_json(title_of(profile), runs);
}

}  // namespace remate
