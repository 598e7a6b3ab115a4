#include "trace/totals.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "draw/escape.hpp"
#include "graph/text.hpp"
#include "remate/errors.hpp"
#include "report/table.hpp"

namespace remate {

TraceTotals total_trace(std::vector<TimedEvent> events, std::size_t shown) {
  if (events.empty()) throw InputError("the trace has no timed ops");
  std::ranges::stable_sort(events, [](const TimedEvent& left, const TimedEvent& right) {
    return std::tie(left.track, left.start, right.duration) <
           std::tie(right.track, right.start, left.duration);
  });
  const auto end_of = [](const TimedEvent& event) { return event.start + event.duration; };
  std::map<std::string_view, TraceTotals::Entry> by_name;
  std::vector<const TimedEvent*> open;
  double first = events.front().start;
  double last = first;
  for (const TimedEvent& event : events) {
    while (!open.empty() &&
           (open.back()->track != event.track || end_of(*open.back()) <= event.start)) {
      open.pop_back();
    }
    if (!open.empty()) {
      const double inside = std::min(event.duration, end_of(*open.back()) - event.start);
      by_name[open.back()->name].seconds -= 1e-6 * inside;
    }
    open.push_back(&event);
    by_name[event.name].seconds += 1e-6 * event.duration;
    ++by_name[event.name].calls;
    first = std::min(first, event.start);
    last = std::max(last, end_of(event));
  }

  TraceTotals totals{.total_seconds = 1e-6 * (last - first), .calls = events.size()};
  for (const auto& [name, entry] : by_name) {
    totals.top.push_back({std::string(name), entry.calls, std::max(0.0, entry.seconds)});
    totals.op_seconds += totals.top.back().seconds;
  }
  std::ranges::stable_sort(totals.top, std::greater(), &TraceTotals::Entry::seconds);
  totals.top.resize(std::min(shown, totals.top.size()));
  return totals;
}

std::string totals_table(const TraceTotals& totals) {
  std::string text = format_table(
      "Trace", {{"total time", format_seconds(totals.total_seconds)},
                {"in ops", fmt::format("{} in {} calls, over all threads and devices",
                                       format_seconds(totals.op_seconds), totals.calls)}});
  constexpr std::string_view row = "\n  {:>9}  {:>6}  {:>6}  {}";
  text += "\nTop ops" + fmt::format(row, "own time", "share", "calls", "op");
  for (const auto& [name, calls, seconds] : totals.top) {
    text += fmt::format(row, format_seconds(seconds), format_share(seconds, totals.op_seconds),
                        calls, printable(shorten(name, 100)));
  }
  return text;
}

std::string totals_json(const TraceTotals& totals) {
  std::string top;
  for (const auto& [name, calls, seconds] : totals.top) {
    top += fmt::format(R"({}{{"name":{},"calls":{},"seconds":{}}})", top.empty() ? "" : ",",
                       json_string(name), calls, seconds);
  }
  return fmt::format(R"({{"total_seconds":{},"op_seconds":{},"calls":{},"top_ops":[{}]}})",
                     totals.total_seconds, totals.op_seconds, totals.calls, top);
}

}  // namespace remate
