// The host memory that this process can still get.
#pragma once

#include <filesystem>

#include "remate/graph.hpp"

namespace remate {

// The least that the machine, the process's control groups and its resource limits leave.
// `root` holds the proc and sys folders. Throws Error where the system does not say.
Bytes free_host_bytes(const std::filesystem::path& root = "/");

// The process's own pages that are in memory, without those of files. 0 where that is not known.
Bytes resident_host_bytes();

}  // namespace remate
