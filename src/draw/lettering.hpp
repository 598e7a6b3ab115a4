// A stroke font for ASCII, so that a PNG needs no font from the system. Other characters are boxes.
#pragma once

#include <string_view>
#include <vector>

#include "draw/drawing.hpp"

namespace remate {

std::vector<Line> letter(const Label& label);

// Close to that of the fonts that an SVG gets.
double text_width(std::string_view text, double size);

}  // namespace remate
