// The totals of a trace that is accepted are valid JSON.
#include <nlohmann/json.hpp>

#include "target.hpp"
#include "trace/totals.hpp"

void remate::try_input(std::string_view text) {
  const TraceTotals totals =
      total_trace(is_chrome_trace(text) ? read_chrome_trace(text) : read_xplane(text), 5);
  require(!totals_table(totals).empty() && nlohmann::json::accept(totals_json(totals)));
}
