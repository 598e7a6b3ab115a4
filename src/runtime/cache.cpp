#include "runtime/cache.hpp"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <utility>
#include <vector>

#include "graph/file_io.hpp"
#include "graph/hash.hpp"
#include "remate/errors.hpp"
#include "remate/version.hpp"

namespace remate {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view suffix = ".remate.gz";
constexpr std::size_t most_entries = 2000;

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): Remate sets none
  return value == nullptr ? "" : value;
}

// Returns an empty path if there is no cache.
fs::path folder() {
  if (const std::string own = environment("REMATE_CACHE_DIR"); !own.empty()) {
    return own == "off" ? "" : own;
  }
  if (const fs::path all = environment("XDG_CACHE_HOME"); !all.empty()) return all / "remate";
  const fs::path home = environment("HOME");
  return home.empty() ? home : home / ".cache" / "remate";
}

// Describes the CPU for the cache's keys: kernels and their workspace depend on the CPU, and
// machines may share a home folder.
const std::string& processor() {
  static const std::string description = [] {
    std::ifstream file("/proc/cpuinfo");
    std::string found;
    for (std::string line; std::getline(file, line) && !line.empty();) {
      for (const char* field : {"model name", "flags", "Features", "CPU part"}) {
        if (line.starts_with(field)) found += line;
      }
    }
    return found;
  }();
  return description;
}

std::string digest(std::string_view key, std::string_view value) {
  Hash hash;
  for (const std::string_view part : {value, key, version(), std::string_view(processor())}) {
    hash.add(part);
  }
  return hash.hex();
}

fs::path file_for(std::string_view key) {
  return folder() / digest(key, "").append(suffix);
}

void drop_oldest() {
  std::vector<std::pair<fs::file_time_type, fs::path>> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder())) {
    if (entry.path().string().ends_with(suffix))
      entries.emplace_back(entry.last_write_time(), entry);
  }
  if (entries.size() <= most_entries) return;
  std::ranges::sort(entries);
  entries.resize(entries.size() - most_entries * 3 / 4);
  for (const auto& [time, path] : entries) fs::remove(path);
}

}  // namespace

std::optional<std::string> read_cache(std::string_view key) {
  std::error_code failure;
  if (folder().empty() || !fs::is_regular_file(file_for(key), failure)) return std::nullopt;
  try {
    const std::string text = read_text(file_for(key));
    const std::size_t line_end = text.find('\n');
    std::string value = text.substr(line_end + 1);
    if (text.substr(0, line_end) != digest(key, value)) return std::nullopt;
    fs::last_write_time(file_for(key), fs::file_time_type::clock::now(), failure);
    return value;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

void write_cache(std::string_view key, std::string_view value) {
  if (folder().empty()) return;
  try {
    fs::create_directories(folder());
    write_text(file_for(key), (digest(key, value) + '\n').append(value));
    drop_oldest();
  } catch (const FileError&) {
    return;
  } catch (const fs::filesystem_error&) {
    return;
  }
}

}  // namespace remate
