// The `remate` program: finds the command, and turns errors into exit statuses.
#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "command.hpp"
#include "graph/text.hpp"
#include "remate/errors.hpp"
#include "remate/version.hpp"
#include "report/table.hpp"

namespace remate::cli {
namespace {

constexpr int exit_no_valid_plan = 1;
constexpr int exit_bad_input = 2;

std::vector<Command> all_commands() {
  return {plan_command(),    verify_command(), inspect_command(), report_command(),
          compare_command(), sweep_command(),  export_command(),  estimate_command()};
}

Command find_command(std::string_view name) {
  for (Command& command : all_commands()) {
    if (command.name == name) return std::move(command);
  }
  throw InputError(fmt::format("unknown {} {}; see 'remate --help'",
                               name.starts_with('-') ? "option" : "command", quote(name)));
}

std::string overview() {
  std::vector<TableRow> rows;
  for (const Command& command : all_commands()) rows.emplace_back(command.name, command.summary);
  return fmt::format(
      "Usage: remate COMMAND [arguments]\n       remate --version\n\n"
      "Remate fits a training step in a memory budget by recomputing tensors.\n\n{}\n\n"
      "'remate COMMAND --help' lists a command's options.\n"
      "Exit status: 0 done; 1 no plan fits, or the plan is invalid; 2 bad usage or bad input.\n",
      format_table("Commands:", rows));
}

void dispatch(int argc, char** argv) {
  if (argc < 2) throw InputError("a command is missing; see 'remate --help'");
  const std::string_view word = argv[1];
  if (word == "--version") return fmt::print("remate {}\n", version());
  if (word == "--help" || word == "-h" || word == "help") {
    return fmt::print("{}", argc > 2 ? help_text(find_command(argv[2])) : overview());
  }
  const Command command = find_command(word);
  const Arguments arguments = parse_arguments(command, argc - 1, argv + 1);
  if (arguments.has("help")) return fmt::print("{}", help_text(command));
  command.run(arguments);
}

int fail(const char* message, int status) {
  std::fprintf(stderr, "remate: %s\n", message);
  return status;
}

}  // namespace
}  // namespace remate::cli

int main(int argc, char** argv) {
  using namespace remate::cli;
  try {
    dispatch(argc, argv);
    if (std::fflush(stdout) != 0) {
      throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
    }
    return 0;
  } catch (const remate::BudgetError& error) {
    return fail(error.what(), exit_no_valid_plan);
  } catch (const remate::InvalidPlan& error) {
    return fail(error.what(), exit_no_valid_plan);
  } catch (const std::bad_alloc&) {
    return fail("out of memory", exit_bad_input);
  } catch (const std::exception& error) {
    return fail(error.what(), exit_bad_input);
  }
}
