// The library's version.
#pragma once

#include <string_view>

namespace remate {

std::string_view version();

}  // namespace remate
