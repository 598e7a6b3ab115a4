// Reads Chrome's trace event format.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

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
  return std::ranges::count(categories, text_of(event, "cat")) > 0 || event.contains("long_name");
}

class Collector {
 public:
  void add(const json& event) {
    const std::string type = text_of(event, "ph");
    if (type != "X" && type != "B" && type != "E") return;
    const std::string track = text_of(event, "pid") + "/" + text_of(event, "tid");
    if (type == "E" && !open_.contains(track)) return;
    std::vector<Slice>& open = open_[track];
    if (type != "E") {
      open.push_back({{text_of(event, "name"), track, time_of(event, "ts")}, is_op(event)});
      count_event(open.back().event, held_bytes_);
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
  std::size_t held_bytes_ = 0;
};

// Hands each event's few keys to the collector. As a tree, a long trace would take gigabytes.
class EventScanner final : public json::json_sax_t {
 public:
  EventScanner(std::string_view text, int event_depth) : text_(text), event_depth_(event_depth) {}

  std::vector<TimedEvent> take() { return collector_.take(); }

  bool null() override { return keep(nullptr); }
  bool boolean(bool value) override { return keep(value); }
  bool number_integer(std::int64_t value) override { return keep(value); }
  bool number_unsigned(std::uint64_t value) override { return keep(value); }
  bool number_float(double value, const std::string& /*text*/) override { return keep(value); }
  bool string(std::string& value) override { return keep(value); }
  bool binary(json::binary_t& /*value*/) override { return true; }

  bool key(std::string& name) override {
    if (depth_ == event_depth_) key_ = name;
    if (depth_ == event_depth_ + 1 && key_ == "args" && name == "long_name") event_[name] = true;
    return true;
  }

  bool start_array(std::size_t /*size*/) override { return descend(); }
  bool start_object(std::size_t /*size*/) override { return descend(); }
  bool end_array() override { return ascend(); }
  bool end_object() override { return ascend(); }

  bool parse_error(std::size_t /*at*/, const std::string& /*token*/,
                   const json::exception& error) override {
    throw_syntax_error(text_, error);
  }

 private:
  bool descend() {
    if (++depth_ <= max_json_depth) return true;
    throw InputError(fmt::format("the JSON is nested more than {} deep", max_json_depth));
  }

  bool ascend() {
    if (depth_-- != event_depth_) return true;
    collector_.add(event_);
    event_.clear();
    key_.clear();
    return true;
  }

  template <typename Value>
  bool keep(const Value& value) {
    constexpr std::array<std::string_view, 7> keys{"ph", "name", "cat", "pid", "tid", "ts", "dur"};
    if (depth_ == event_depth_ && std::ranges::count(keys, key_) > 0) event_[key_] = value;
    return true;
  }

  std::string_view text_;
  int event_depth_;
  int depth_ = 0;
  std::string key_;
  json event_ = json::object();
  Collector collector_;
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
  EventScanner scanner(text, is_bare_list(text) ? 2 : 3);
  json::sax_parse(text, &scanner);
  return scanner.take();
}

}  // namespace remate
