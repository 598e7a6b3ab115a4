#include "graph/text.hpp"

#include <fmt/format.h>

#include <array>

namespace remate {

std::string format_bytes(Bytes bytes) {
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double size = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; size >= 1024; size /= 1024) ++unit;
  return fmt::format("{:.{}f} {}", size, size < 10 ? 2 : 1, units.at(unit));
}

std::string printable(std::string_view text) {
  std::string result;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < 0x20 || code == 0x7f) {
      result += fmt::format("\\x{:02x}", code);
    } else {
      result += letter;
    }
  }
  return result;
}

std::string quote(std::string_view name) {
  constexpr std::size_t longest = 160;
  if (name.size() <= longest) return "'" + printable(name) + "'";
  std::size_t cut = longest;
  while (cut > 0 && (static_cast<unsigned char>(name[cut]) & 0xc0) == 0x80) --cut;  // UTF-8
  return "'" + printable(name.substr(0, cut)) + "...'";
}

}  // namespace remate
