#include "draw/escape.hpp"

#include <fmt/format.h>

#include "graph/text.hpp"

namespace remate {
namespace {

bool is_trailing(char byte) {
  return (static_cast<unsigned char>(byte) & 0xc0) == 0x80;
}

// The length of the character that the text starts with, or 0 if XML could not hold it.
std::size_t character_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  const std::size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (lead < 0xc2 || lead > 0xf4 || text.size() < length) return 0;
  char32_t code = lead & (0x7f >> length);
  for (std::size_t at = 1; at < length; ++at) {
    if (!is_trailing(text[at])) return 0;
    code = code << 6 | (text[at] & 0x3f);
  }
  const bool overlong = (length == 3 && code < 0x800) || (length == 4 && code < 0x10000);
  const bool reserved = (code >= 0xd800 && code < 0xe000) || code == 0xfffe || code == 0xffff;
  return overlong || reserved || code > 0x10ffff ? 0 : length;
}

// `spell` gives the replacement of an ASCII character.
std::string escape(std::string_view text, std::string (*spell)(char)) {
  std::string result;
  while (!text.empty()) {
    const std::size_t length = character_length(text);
    if (length == 0) result += "\xef\xbf\xbd";
    if (length == 1) result += spell(text[0]);
    if (length > 1) result += text.substr(0, length);
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return result;
}

bool is_among(char letter, std::string_view letters) {
  return letters.find(letter) != std::string_view::npos;
}

}  // namespace

std::string xml_text(std::string_view text) {
  return escape(printable(text), [](char letter) {
    return is_among(letter, "<>&\"'") ? fmt::format("&#{};", +letter) : std::string{letter};
  });
}

std::string json_string(std::string_view text) {
  const auto spell = [](char letter) {
    if (is_among(letter, "\"\\")) return std::string{'\\', letter};
    return letter < ' ' || letter == '<' ? fmt::format("\\u{:04x}", +letter) : std::string{letter};
  };
  return '"' + escape(text, spell) + '"';
}

std::string dot_string(std::string_view text) {
  const auto spell = [](char letter) -> std::string {
    if (letter == '\n') return "\\n";
    if (letter == '&') return "&amp;";  // Graphviz reads entities in plain labels too
    if (letter < ' ') return " ";
    return is_among(letter, "\"\\") ? std::string{'\\', letter} : std::string{letter};
  };
  return '"' + escape(text, spell) + '"';
}

std::string csv_field(std::string_view text) {
  const std::size_t first = text.find_first_not_of(' ');
  const bool formula = first != std::string_view::npos && is_among(text[first], "=+-@");
  const auto spell = [](char letter) { return std::string(letter == '"' ? 2 : 1, letter); };
  return (formula ? "\"'" : "\"") + escape(printable(text), spell) + '"';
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
