// Texts kept on disk from one run to the next, for this version of Remate on this kind of CPU.
//
// The folder is $REMATE_CACHE_DIR, or "remate" in the user's cache folder; the value "off" turns
// the cache off. An entry that is damaged or cannot be written is simply absent.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace remate {

std::optional<std::string> read_cache(std::string_view key);

// Several processes may write one key at once: a reader gets one whole value.
void write_cache(std::string_view key, std::string_view value);

}  // namespace remate
