// Refuses oversized JSON before the parser spends time and memory on it.
#pragma once

#include <string_view>

namespace remate {

// Throws an InputError that names the line, the column and the limit. It checks no syntax.
void check_json_limits(std::string_view text);

}  // namespace remate
