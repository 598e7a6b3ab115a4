// remate verify
#include <fmt/format.h>

#include "files.hpp"
#include "report/summary.hpp"
#include "report/table.hpp"

namespace remate::cli {
namespace {

void run_verify(const Arguments& arguments) {
  const Plan checked = load_verified(arguments).second;
  if (arguments.has("json")) return fmt::print("{}\n", verified_json(checked));
  fmt::print("{}\nThe plan is valid.\n", plan_table(checked));
}

}  // namespace

Command verify_command() {
  return {.name = "verify",
          .summary = "Replay a plan on its graph, and check its order, its peak and its budget",
          .operands = {"GRAPH", "PLAN"},
          .options = {json_option()},
          .example = "remate verify graph.json plan.json",
          .run = run_verify};
}

}  // namespace remate::cli
