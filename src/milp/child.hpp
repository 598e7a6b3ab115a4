// Work in a child process, which can be ended at any moment. HiGHS overruns its own time limit, and
// parts of it ignore a request to stop.
#pragma once

#include <functional>
#include <span>

namespace remate {

using Send = std::function<void(std::span<const double> message)>;

// Forks, runs `work` there, and hands each message that it sends to `receive` here. The child has
// only the calling thread, so `work` must take no lock of this process. Returns false if
// `should_stop` ended it. Throws Error if it could not start, or if it died.
bool run_in_child(const std::function<void(const Send&)>& work, const Send& receive,
                  const std::function<bool()>& should_stop);

}  // namespace remate
