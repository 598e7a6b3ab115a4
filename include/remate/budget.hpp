// How much memory a step may use.
#pragma once

#include <cstdint>
#include <string_view>

#include "remate/graph.hpp"

namespace remate {

struct Budget {
  enum class Kind : std::uint8_t {
    bytes,      // "8GiB", "8e9"
    share,      // "50%" of the plain peak
    smallest,   // "min"
    automatic,  // "auto": a front end turns it into bytes
    none,       // a classic rule's own schedule, whatever it takes
  };

  Kind kind = Kind::bytes;
  Bytes bytes = 0;   // for Kind::bytes
  double share = 0;  // for Kind::share; 0.5 is 50%
};

// Throws InputError, with the likely meaning where the text is ambiguous.
Budget parse_budget(std::string_view text);

}  // namespace remate
