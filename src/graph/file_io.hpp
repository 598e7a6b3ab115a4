// Whole text files in and out.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "remate/errors.hpp"

namespace remate {

// The file as UTF-8, whether it is gzipped, has a byte-order mark or is UTF-16.
// "-" is standard input.
std::string read_text(const std::filesystem::path& path);

// Either the whole text replaces the file or the old file stays. A ".gz" name is gzipped.
void write_text(const std::filesystem::path& path, std::string_view text);

// The path as messages show it.
std::string display_name(const std::filesystem::path& path);

// Returns `read()`, whose errors are about the content of this file, and so name it.
template <typename Read>
auto naming_file(const std::filesystem::path& path, const Read& read) {
  try {
    return read();
  } catch (const InputError& error) {
    throw InputError(display_name(path) + ": " + error.what());
  }
}

}  // namespace remate
