// Typed access to a JSON document, with errors that name the place.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace remate {

// The one name that "requires" may list.
inline constexpr std::string_view offload_feature = "offload";

// Parses a Remate file and checks its "format", "version" and "requires" keys.
nlohmann::json parse_document(std::string_view text, std::string_view format);

// Throws an InputError that says where the parser stopped, and why.
[[noreturn]] void throw_syntax_error(std::string_view text, const nlohmann::json::exception& error);

// A value and the way to it. It must not outlive the field that it came from.
class JsonField {
 public:
  explicit JsonField(const nlohmann::json& document) : value_(&document) {}

  JsonField at(const char* key) const;
  std::optional<JsonField> find(const char* key) const;  // null counts as absent
  JsonField item(std::size_t position) const;
  std::size_t item_count() const;

  bool boolean() const;
  double number() const;
  std::int64_t integer() const;  // 4096.0 is one
  std::int32_t index() const;
  std::vector<std::int32_t> indices() const;
  const std::string& text() const;

  [[noreturn]] void fail(std::string_view expected) const;

 private:
  JsonField(const nlohmann::json& value, const JsonField* parent, const char* key,
            std::size_t position)
      : value_(&value), parent_(parent), key_(key), position_(position) {}

  std::string place() const;

  const nlohmann::json* value_;
  const JsonField* parent_ = nullptr;
  const char* key_ = nullptr;  // null for an item of a list
  std::size_t position_ = 0;
};

}  // namespace remate
