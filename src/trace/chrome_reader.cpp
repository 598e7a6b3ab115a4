// Reads Chrome's trace event format.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <tuple>

#include "graph/json_input.hpp"
#include "graph/limits.hpp"
#include "graph/text.hpp"
#include "remate/errors.hpp"
#include "trace/reader.hpp"

namespace remate {
namespace {

using nlohmann::json;

constexpr std::string_view blanks = " \t\r\n";
constexpr double latest_microsecond = 1e20;

std::string text_of(const json& event, const char* key) {
  const auto found = event.find(key);
  if (found == event.end()) return "";
  return found->is_string() ? found->get<std::string>() : found->dump();
}

double time_of(const json& event, const char* key) {
  const auto found = event.find(key);
  if (found != event.end() && found->is_number()) {
    if (const double time = *found; std::abs(time) < latest_microsecond) return time;
  }
  throw InputError(
      fmt::format("event {} has no valid '{}': expected a number of microseconds, found {}",
                  quote(text_of(event, "name")), key, quote(text_of(event, key))));
}

bool is_op(const json& event) {
  constexpr std::array<std::string_view, 6> categories{"op",     "Op",         "cpu_op",
                                                       "kernel", "gpu_memcpy", "gpu_memset"};
  const auto arguments = event.find("args");
  return std::ranges::count(categories, text_of(event, "cat")) > 0 ||
         (arguments != event.end() && arguments->contains("long_name"));
}

class Collector {
 public:
  void add(const json& event) {
    const std::string type = text_of(event, "ph");
    if (type != "X" && type != "B" && type != "E") return;
    const std::string track = text_of(event, "pid") + "/" + text_of(event, "tid");
    std::vector<Slice>& open = open_[track];
    if (type != "E") {
      open.push_back({{text_of(event, "name"), track, time_of(event, "ts")}, is_op(event)});
    }
    if (type == "B" || open.empty()) return;
    Slice& slice = open.back();
    const double duration =
        type == "X" ? time_of(event, "dur") : time_of(event, "ts") - slice.event.start;
    slice.event.duration = std::max(0.0, duration);
    (slice.is_op ? ops_ : others_).push_back(std::move(slice.event));
    open.pop_back();
  }

  std::vector<TimedEvent> take() { return std::move(ops_.empty() ? others_ : ops_); }

 private:
  struct Slice {
    TimedEvent event;
    bool is_op = false;
  };

  std::map<std::string, std::vector<Slice>> open_;
  std::vector<TimedEvent> ops_;
  std::vector<TimedEvent> others_;
};

bool is_bare_list(std::string_view text) {
  const std::size_t first = text.find_first_not_of(blanks);
  return first != std::string_view::npos && text[first] == '[';
}

}  // namespace

bool is_chrome_trace(std::string_view text) {
  constexpr std::string_view key = "\"traceEvents\"";
  for (std::size_t at = text.find(key); at != std::string_view::npos; at = text.find(key, at + 1)) {
    const std::size_t next = text.find_first_not_of(blanks, at + key.size());
    if (next != std::string_view::npos && text[next] == ':') return true;
  }
  return is_bare_list(text);
}

std::vector<TimedEvent> read_chrome_trace(std::string_view text) {
  const int event_depth = is_bare_list(text) ? 1 : 2;
  Collector collector;
  // Each event is dropped once it is read: as a tree, a long trace would take gigabytes.
  const auto take_event = [&](int depth, json::parse_event_t happened, json& value) {
    if (depth > max_json_depth) {
      throw InputError(fmt::format("the JSON is nested more than {} deep", max_json_depth));
    }
    if (depth != event_depth || happened != json::parse_event_t::object_end) return true;
    collector.add(value);
    return false;
  };
  try {
    std::ignore = json::parse(text, take_event);
  } catch (const json::exception& error) {
    throw_syntax_error(text, error);
  }
  return collector.take();
}

}  // namespace remate
