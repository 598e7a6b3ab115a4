// 64-bit FNV-1a. Stored plans carry a hash made with it, so it never changes.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace remate {

class Hash {
 public:
  void add(std::int64_t number) {  // little-endian
    for (int shift = 0; shift < 64; shift += 8)
      add_byte(static_cast<std::uint64_t>(number) >> shift);
  }

  void add(const std::vector<std::int32_t>& indices) {
    add(std::ssize(indices));
    for (const std::int32_t index : indices) add(index);
  }

  void add(std::string_view text) {
    add(std::ssize(text));
    for (const char letter : text) add_byte(static_cast<unsigned char>(letter));
  }

  std::string hex() const { return fmt::format("{:016x}", state_); }

 private:
  void add_byte(std::uint64_t bits) { state_ = (state_ ^ (bits & 0xff)) * 0x100000001b3; }

  std::uint64_t state_ = 0xcbf29ce484222325;
};

}  // namespace remate
