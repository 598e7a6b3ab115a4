// Where a trace's time goes. No text ends in a newline.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "trace/reader.hpp"

namespace remate {

struct TraceTotals {
  struct Entry {
    std::string name;
    std::size_t calls = 0;
    double seconds = 0;  // without the ops nested in it
  };

  double total_seconds = 0;  // from the first op's start to the last one's end
  double op_seconds = 0;     // over all threads and devices
  std::size_t calls = 0;
  std::vector<Entry> top;
};

// Throws InputError if there are no events.
TraceTotals total_trace(std::vector<TimedEvent> events, std::size_t shown);

std::string totals_table(const TraceTotals& totals);
std::string totals_json(const TraceTotals& totals);

}  // namespace remate
