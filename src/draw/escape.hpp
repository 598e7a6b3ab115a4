// Names from a model, made harmless for each file format. Bytes that are not UTF-8 become U+FFFD.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace remate {

// For XML and HTML, as content or as a quoted attribute.
std::string xml_text(std::string_view text);

// With its quotes. Safe inside a <script> element too.
std::string json_string(std::string_view text);

// With its quotes. A newline breaks the label's line.
std::string dot_string(std::string_view text);

// With its quotes. An apostrophe goes before what a spreadsheet would run as a formula.
std::string csv_field(std::string_view text);

// At most `longest` bytes: a longer text loses its middle, since paths differ at their ends.
std::string shorten(std::string_view text, std::size_t longest);

}  // namespace remate
