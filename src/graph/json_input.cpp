#include "graph/json_input.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "graph/json_limits.hpp"
#include "graph/text.hpp"
#include "remate/errors.hpp"

namespace remate {
namespace {

using nlohmann::json;

// The parser's words for these do not say what is wrong.
std::string_view explain_fault(std::string_view rest) {
  if (rest.starts_with("NaN") || rest.starts_with("Infinity")) {
    return " (JSON has no NaN or Infinity)";
  }
  if (rest.starts_with("/") || rest.starts_with("#")) return " (JSON has no comments)";
  if (rest.starts_with("```")) return " (remove the Markdown fence)";
  return "";
}

json parse_json(std::string_view text) {
  if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) {
    throw InputError("the file is empty");
  }
  check_json_limits(text);
  try {
    return json::parse(text);
  } catch (const json::exception& error) {
    throw_syntax_error(text, error);
  }
}

}  // namespace

void throw_syntax_error(std::string_view text, const json::exception& error) {
  // Drop the library's error code, and its echo of the input, which may be long or not UTF-8.
  std::string_view reason = error.what();
  reason.remove_prefix(reason.find("] ") + 2);
  const auto* syntax = dynamic_cast<const json::parse_error*>(&error);
  const std::size_t at = syntax == nullptr ? text.size() : syntax->byte - 1;
  throw InputError(
      fmt::format("not valid JSON: {}{}",
                  printable(reason.substr(0, reason.find("; last read")).substr(0, 200)),
                  explain_fault(text.substr(std::min(at, text.size())))));
}

json parse_document(std::string_view text, std::string_view format) {
  json document = parse_json(text);
  const JsonField root(document);
  if (const JsonField found = root.at("format"); found.text() != format) found.fail(quote(format));
  const JsonField version = root.at("version");
  if (version.integer() > 1) {
    throw InputError(fmt::format(
        "the file has format version {}, and this Remate reads version 1: upgrade Remate",
        version.integer()));
  }
  if (version.integer() < 1) version.fail("1");
  const auto features = root.find("requires");
  for (std::size_t at = 0; features && at < features->item_count(); ++at) {
    if (features->item(at).text() == offload_feature) continue;
    throw InputError(fmt::format("the file requires {}, which this Remate lacks: upgrade Remate",
                                 quote(features->item(at).text())));
  }
  return document;
}

JsonField JsonField::at(const char* key) const {
  if (const auto field = find(key)) return *field;
  throw InputError(fmt::format("{} has no '{}'", place(), key));
}

std::optional<JsonField> JsonField::find(const char* key) const {
  if (!value_->is_object()) fail("an object");
  const auto found = value_->find(key);
  if (found == value_->end() || found->is_null()) return std::nullopt;
  return JsonField(*found, this, key, 0);
}

JsonField JsonField::item(std::size_t position) const {
  return {value_->at(position), this, nullptr, position};
}

std::size_t JsonField::item_count() const {
  if (!value_->is_array()) fail("a list");
  return value_->size();
}

bool JsonField::boolean() const {
  if (!value_->is_boolean()) fail("true or false");
  return value_->get<bool>();
}

double JsonField::number() const {
  if (!value_->is_number()) fail("a number");
  return value_->get<double>();
}

std::int64_t JsonField::integer() const {
  if (!value_->is_number() || std::trunc(number()) != number()) fail("a whole number");
  if (std::abs(number()) >= 0x1p63) fail("a whole number below 2^63");
  return value_->get<std::int64_t>();
}

std::int32_t JsonField::index() const {
  const std::int64_t value = integer();
  if (value < 0 || value > std::numeric_limits<std::int32_t>::max()) fail("an index in range");
  return static_cast<std::int32_t>(value);
}

std::vector<std::int32_t> JsonField::indices() const {
  std::vector<std::int32_t> result(item_count());
  for (std::size_t at = 0; at < result.size(); ++at) result[at] = item(at).index();
  return result;
}

const std::string& JsonField::text() const {
  if (!value_->is_string()) fail("a string");
  return value_->get_ref<const std::string&>();
}

void JsonField::fail(std::string_view expected) const {
  const std::string found = value_->is_object()   ? "an object"
                            : value_->is_array()  ? "a list"
                            : value_->is_string() ? "the string " + quote(text())
                                                  : value_->dump();
  throw InputError(fmt::format("{}: expected {}, found {}", place(), expected, found));
}

std::string JsonField::place() const {
  if (parent_ == nullptr) return "the top level";
  if (key_ == nullptr) return fmt::format("{}[{}]", parent_->place(), position_);
  return parent_->parent_ == nullptr ? key_ : fmt::format("{}.{}", parent_->place(), key_);
}

}  // namespace remate
