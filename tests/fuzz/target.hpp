// What holds for every reader: it takes an input, or refuses it with one line of its own.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "remate/errors.hpp"

namespace remate {

// Each target defines it.
void try_input(std::string_view text);

inline void require(bool condition) {
  if (!condition) std::abort();
}

}  // namespace remate

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  try {
    remate::try_input({reinterpret_cast<const char*>(bytes), size});
  } catch (const remate::Error& error) {
    const std::string_view message = error.what();
    remate::require(!message.empty() && message.find('\n') == std::string_view::npos);
  }
  return 0;
}
