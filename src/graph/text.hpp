// Sizes and names as they appear in messages and tables.
#pragma once

#include <string>
#include <string_view>

#include "remate/graph.hpp"

namespace remate {

// "512 B", "3.25 MiB".
std::string format_bytes(Bytes bytes);

// The text on one line, with control characters escaped.
std::string printable(std::string_view text);

// A name from the user's input, in quotes, on one line and of bounded length.
std::string quote(std::string_view name);

}  // namespace remate
