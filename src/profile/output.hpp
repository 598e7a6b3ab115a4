// A profile as tables and as a trace file. No table ends in a newline.
#pragma once

#include <string>

#include "profile/profile.hpp"

namespace remate {

// The totals, the phases, and the top layers and ops by time and by memory.
std::string profile_table(const Profile& profile, const Ranking& ranking);

// A trace file in which each run of an op takes its mean time.
std::string profile_trace(const Profile& profile);

}  // namespace remate
