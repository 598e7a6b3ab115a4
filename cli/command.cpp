#include "command.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <getopt.h>

#include <algorithm>
#include <charconv>

#include "graph/text.hpp"
#include "remate/errors.hpp"
#include "report/table.hpp"

namespace remate::cli {
namespace {

// What getopt_long returns for an operand, and the first of the codes that stand for our options.
constexpr int operand_code = 1;
constexpr int first_option_code = 256;

std::vector<Option> with_help(std::vector<Option> options) {
  options.push_back({"help", "", "show this help", 'h'});
  return options;
}

template <typename Number>
std::optional<Number> parse_number(const std::string& text) {
  Number number{};
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (status != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

const Option* find_option(const std::vector<Option>& options, int code) {
  if (code >= first_option_code) return &options[code - first_option_code];
  const auto found = std::ranges::find(options, static_cast<char>(code), &Option::letter);
  return code == 0 || found == options.end() ? nullptr : &*found;
}

std::string describe_fault(const Option* option, int code, const char* last_word) {
  if (option != nullptr) {
    return fmt::format("--{} {}", option->name, code == ':' ? "needs a value" : "takes no value");
  }
  return "unknown option " +
         quote(optopt == 0 ? std::string(last_word) : std::string{'-', static_cast<char>(optopt)});
}

}  // namespace

std::optional<std::string> Arguments::text(const std::string& option) const {
  if (!has(option)) return std::nullopt;
  return values.at(option).back();
}

std::optional<double> Arguments::number(const std::string& option) const {
  if (!has(option)) return std::nullopt;
  if (const auto number = parse_number<double>(*text(option))) return number;
  throw InputError(fmt::format("--{} takes a number, not {}", option, quote(*text(option))));
}

std::optional<std::uint64_t> Arguments::count(const std::string& option, std::uint64_t least,
                                              std::uint64_t most) const {
  if (!has(option)) return std::nullopt;
  const auto number = parse_number<std::uint64_t>(*text(option));
  if (number && *number >= least && *number <= most) return number;
  throw InputError(fmt::format("--{} takes a whole number from {} to {}, not {}", option, least,
                               most, quote(*text(option))));
}

Arguments parse_arguments(const Command& command, int argc, char** argv) {
  const std::vector<Option> options = with_help(command.options);
  std::vector<option> long_options;
  std::string letters = "-:";  // operands may come between options, and getopt prints nothing
  for (const Option& entry : options) {
    long_options.push_back({entry.name, entry.value.empty() ? no_argument : required_argument,
                            nullptr, first_option_code + static_cast<int>(long_options.size())});
    if (entry.letter != 0) letters += std::string{entry.letter} + (entry.value.empty() ? "" : ":");
  }
  long_options.emplace_back();

  Arguments arguments;
  std::vector<std::string> faults;
  for (int code = 0;
       (code = getopt_long(argc, argv, letters.c_str(), long_options.data(), nullptr)) != -1;) {
    if (code == operand_code) {
      arguments.operands.emplace_back(optarg);
    } else if (const Option* entry = find_option(options, code)) {
      std::vector<std::string>& values = arguments.values[entry->name];
      values.emplace_back(entry->value.empty() ? "" : optarg);
      while (entry->value.ends_with("...") && optind < argc && argv[optind][0] != '-') {
        values.emplace_back(argv[optind++]);
      }
    } else {
      faults.push_back(describe_fault(find_option(options, optopt), code, argv[optind - 1]));
    }
  }
  arguments.operands.insert(arguments.operands.end(), argv + optind, argv + argc);

  const std::size_t given = arguments.operands.size();
  const std::size_t wanted = command.operands.size();
  if (given < wanted) faults.push_back(fmt::format("{} is missing", command.operands[given]));
  if (given > wanted) faults.push_back("unexpected argument " + quote(arguments.operands[wanted]));
  if (faults.empty() || arguments.has("help")) return arguments;
  throw InputError(fmt::format("{}; see 'remate {} --help'", faults.front(), command.name));
}

std::string help_text(const Command& command) {
  std::vector<TableRow> rows;
  for (const Option& option : with_help(command.options)) {
    const std::string letter = option.letter != 0 ? fmt::format("-{},", option.letter) : "";
    rows.emplace_back(fmt::format("{:3} --{} {}", letter, option.name, option.value), option.help);
  }
  return fmt::format(
      "Usage: remate {} {} [options]\n\n{}.\nFiles are JSON, gzipped or not; - is standard "
      "input.\n\n{}\n\nExample:\n  {}\n",
      command.name, fmt::join(command.operands, " "), command.summary,
      format_table("Options:", rows), command.example);
}

Option json_option() {
  return {"json", "", "print JSON instead of a table"};
}

}  // namespace remate::cli
