// Whole text files in and out.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace remate {

// The file as UTF-8, whether it is gzipped, has a byte-order mark or is UTF-16.
// "-" is standard input.
std::string read_text(const std::filesystem::path& path);

// Either the whole text replaces the file or the old file stays. A ".gz" name is gzipped.
void write_text(const std::filesystem::path& path, std::string_view text);

// The path as messages show it.
std::string display_name(const std::filesystem::path& path);

}  // namespace remate
