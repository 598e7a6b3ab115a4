#include "runtime/host_memory.hpp"

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string>

#include "remate/errors.hpp"

namespace remate {
namespace {

namespace fs = std::filesystem;

constexpr Bytes unlimited = std::numeric_limits<Bytes>::max();
constexpr Bytes kibibyte = 1024;

// The number after `label` on the first line that starts with it. A word such as "max" is none.
std::optional<Bytes> read_figure(const fs::path& file, const std::string& label = "") {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    if (!line.starts_with(label)) continue;
    Bytes figure = 0;
    if (std::istringstream(line.substr(label.size())) >> figure) return figure;
    break;
  }
  return std::nullopt;
}

struct GroupFiles {
  const char* mount;
  std::array<const char*, 2> limits;  // above memory.high, a process is slowed to a crawl
  const char* usage;
  std::array<const char*, 2> file_cache;  // counts as usage, but is given up on demand
};

constexpr GroupFiles version_1{"sys/fs/cgroup/memory",
                               {"memory.limit_in_bytes", "memory.memsw.limit_in_bytes"},
                               "memory.usage_in_bytes",
                               {"total_inactive_file ", "total_active_file "}};
constexpr GroupFiles version_2{"sys/fs/cgroup",
                               {"memory.max", "memory.high"},
                               "memory.current",
                               {"inactive_file ", "active_file "}};

// A group is also bound by the limits of all groups above it.
Bytes free_in_group(const fs::path& root, const GroupFiles& files, fs::path group) {
  Bytes least = unlimited;
  for (;; group = group.parent_path()) {
    const fs::path folder = root / files.mount / group;
    Bytes used = read_figure(folder / files.usage).value_or(0);
    for (const char* label : files.file_cache) {
      used -= read_figure(folder / "memory.stat", label).value_or(0);
    }
    for (const char* name : files.limits) {
      const std::optional<Bytes> limit = read_figure(folder / name);
      if (limit) least = std::min(least, *limit - std::max<Bytes>(0, used));
    }
    if (group.empty()) return least;
  }
}

Bytes free_in_groups(const fs::path& root) {
  Bytes least = unlimited;
  std::ifstream stream(root / "proc/self/cgroup");
  for (std::string line; std::getline(stream, line);) {  // id:controllers:path
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && controllers.find("memory") == std::string::npos) continue;
    const fs::path group = fs::path(line.substr(second + 1)).relative_path();
    least =
        std::min(least, free_in_group(root, controllers.empty() ? version_2 : version_1, group));
  }
  return least;
}

Bytes free_under_limit(const fs::path& root, const char* limit_label, const char* usage_label) {
  const auto limit = read_figure(root / "proc/self/limits", limit_label);
  if (!limit) return unlimited;
  return *limit - kibibyte * read_figure(root / "proc/self/status", usage_label).value_or(0);
}

}  // namespace

Bytes resident_host_bytes() {
  return kibibyte * read_figure("/proc/self/status", "RssAnon:").value_or(0);
}

Bytes free_host_bytes(const fs::path& root) {
  const auto machine = read_figure(root / "proc/meminfo", "MemAvailable:");
  if (!machine) {
    throw Error("this system does not report its free memory: give the budget in bytes");
  }
  return std::max<Bytes>(0, std::min({*machine * kibibyte, free_in_groups(root),
                                      free_under_limit(root, "Max address space", "VmSize:"),
                                      free_under_limit(root, "Max data size", "VmData:")}));
}

}  // namespace remate
