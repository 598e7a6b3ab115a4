// A command of the program: what it takes, and how its arguments are read.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace remate::cli {

struct Option {
  const char* name = "";   // without the dashes
  std::string_view value;  // what the help calls its value; empty for a flag, "X..." for a list
  std::string help;
  char letter = 0;
};

// The accessors throw InputError for a value of the wrong kind. If an option is given twice, the
// last counts.
struct Arguments {
  std::vector<std::string> operands;
  std::map<std::string, std::vector<std::string>> values;

  bool has(const std::string& option) const { return values.contains(option); }
  std::optional<std::string> text(const std::string& option) const;
  std::optional<double> number(const std::string& option) const;
  std::optional<std::uint64_t> count(const std::string& option, std::uint64_t least,
                                     std::uint64_t most) const;
};

struct Command {
  std::string_view name;
  std::string_view summary;
  std::vector<std::string_view> operands;
  std::vector<Option> options;
  std::string_view example;
  void (*run)(const Arguments&) = nullptr;
};

// argv[0] is the command's name. Throws InputError, unless --help is among the arguments.
Arguments parse_arguments(const Command& command, int argc, char** argv);

std::string help_text(const Command& command);

Option json_option();

Command plan_command();
Command verify_command();
Command inspect_command();
Command report_command();
Command compare_command();
Command sweep_command();
Command export_command();
Command estimate_command();

}  // namespace remate::cli
