#include "files.hpp"

#include <fmt/format.h>

#include "graph/file_io.hpp"
#include "graph/text.hpp"

namespace remate::cli {

std::pair<Graph, Plan> load_verified(const Arguments& arguments) {
  if (arguments.operands[0] == "-" && arguments.operands[1] == "-") {
    throw InputError("the graph and the plan cannot both come from standard input");
  }
  Graph graph = load_graph(arguments.operands[0]);
  const Plan stored = load_plan(arguments.operands[1]);
  Plan plan = naming_file(arguments.operands[1], [&] { return verify(graph, stored); });
  return {std::move(graph), std::move(plan)};
}

void check_outputs(const Arguments& arguments, std::initializer_list<const char*> options) {
  for (const char* option : options) {
    const std::optional<std::string> output = arguments.text(option);
    if (!output) continue;
    if (output == "-") throw InputError(fmt::format("--{} needs a file's name, not '-'", option));
    std::error_code no_such_file;
    const std::filesystem::path folder = std::filesystem::path(*output).parent_path();
    if (!folder.empty() && !std::filesystem::is_directory(folder, no_such_file)) {
      throw InputError(fmt::format("cannot write {}: no such folder", display_name(*output)));
    }
    for (const std::string& input : arguments.operands) {
      if (std::filesystem::equivalent(*output, input, no_such_file)) {
        throw InputError(fmt::format("--{} {} would replace an input", option, quote(*output)));
      }
    }
  }
}

}  // namespace remate::cli
