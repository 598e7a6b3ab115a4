#include "draw/escape.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "graph/text.hpp"

namespace remate {
namespace {

bool is_trailing(char byte) {
  return (static_cast<unsigned char>(byte) & 0xc0) == 0x80;
}

// `spell` gives the replacement of each byte, and leaves those of longer characters as they are.
std::string respell(std::string_view text, std::string (*spell)(char)) {
  std::string result;
  for (const char letter : text) result += spell(letter);
  return result;
}

std::string as_json(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// Bytes that are not UTF-8 become U+FFFD, and so do the two characters that XML forbids.
std::string valid_text(std::string_view text) {
  auto valid = nlohmann::json::parse(as_json(text)).get<std::string>();
  for (const char* forbidden : {"\ufffe", "\uffff"}) {
    for (std::size_t at = 0; (at = valid.find(forbidden, at)) != std::string::npos;) {
      valid.replace(at, 3, "\ufffd");
    }
  }
  return valid;
}

bool is_among(char letter, std::string_view letters) {
  return letters.find(letter) != std::string_view::npos;
}

}  // namespace

std::string xml_text(std::string_view text) {
  return respell(valid_text(printable(text)), [](char letter) {
    return is_among(letter, "<>&\"'") ? fmt::format("&#{};", +letter) : std::string{letter};
  });
}

std::string json_string(std::string_view text) {
  return respell(as_json(text), [](char letter) {
    return letter == '<' ? std::string("\\u003c") : std::string{letter};
  });
}

std::string dot_string(std::string_view text) {
  const auto spell = [](char letter) -> std::string {
    if (letter == '\n') return "\\n";
    if (letter == '&') return "&amp;";  // Graphviz reads entities in plain labels too
    if (static_cast<unsigned char>(letter) < ' ') return " ";
    return is_among(letter, "\"\\") ? std::string{'\\', letter} : std::string{letter};
  };
  return '"' + respell(valid_text(text), spell) + '"';
}

std::string csv_field(std::string_view text) {
  const std::size_t first = text.find_first_not_of(' ');
  const bool formula = first != std::string_view::npos && is_among(text[first], "=+-@");
  const auto spell = [](char letter) { return std::string(letter == '"' ? 2 : 1, letter); };
  return (formula ? "\"'" : "\"") + respell(valid_text(printable(text)), spell) + '"';
}

std::string shorten(std::string_view text, std::size_t longest) {
  if (text.size() <= longest) return std::string(text);
  const std::size_t kept = longest > 3 ? longest - 3 : 0;
  std::size_t head = kept / 3;
  std::size_t tail = text.size() - (kept - head);
  while (head > 0 && is_trailing(text[head])) --head;
  while (tail < text.size() && is_trailing(text[tail])) ++tail;
  return fmt::format("{}...{}", text.substr(0, head), text.substr(tail));
}

}  // namespace remate
