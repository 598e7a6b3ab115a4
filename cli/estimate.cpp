// remate estimate: it needs PyTorch and transformers, so it hands over to the package's Python.
#include <cerrno>
#include <nlohmann/json.hpp>

#include "command.hpp"
#include "python.hpp"
#include "remate/budget.hpp"
#include "remate/errors.hpp"

namespace remate::cli {
namespace {

constexpr std::uint64_t most_tokens = 1 << 24;

nlohmann::json request_of(const Arguments& arguments) {
  const std::optional<std::string> budget = arguments.text("budget");
  if (!budget) throw InputError("--budget is missing; see 'remate estimate --help'");
  parse_budget(*budget);
  nlohmann::json request{{"budget", *budget},
                         {"batch", arguments.count("batch", 1, most_tokens).value_or(1)},
                         {"length", arguments.count("length", 2, most_tokens).value_or(2048)},
                         {"lora_rank", arguments.count("lora-rank", 0, most_tokens).value_or(0)},
                         {"optimizer", arguments.text("optimizer").value_or("AdamW")},
                         {"device", arguments.text("device").value_or("cuda")},
                         {"is_exact", !arguments.has("inexact")},
                         {"is_4bit", arguments.has("4bit")},
                         {"as_json", arguments.has("json")}};
  for (const char* name : {"dtype", "offload"}) {
    request[name] = arguments.has(name) ? nlohmann::json(*arguments.text(name)) : nullptr;
  }
  return request;
}

void run_estimate(const Arguments& arguments) {
  const std::string request =
      request_of(arguments).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
  exec_python("remate._estimate_command", {arguments.operands[0], request});
  throw FileError("estimate needs Python, with Remate, PyTorch and transformers installed", errno);
}

}  // namespace

Command estimate_command() {
  return {
      .name = "estimate",
      .summary = "Say whether fine-tuning a Hugging Face model fits, from its config.json",
      .operands = {"MODEL"},
      .options = {{"budget", "B", "a size such as 24GiB, a share such as 50%, min or auto", 'b'},
                  {"batch", "N", "sequences in a step (default: 1)"},
                  {"length", "N", "tokens in each (default: 2048)"},
                  {"dtype", "TYPE", "float32, bfloat16 or float16 (default: the config's)"},
                  {"lora-rank", "N", "train adapters on all linear layers (default: 0, none)"},
                  {"4bit", "", "quantise the frozen weights with bitsandbytes, as in QLoRA"},
                  {"optimizer", "NAME", "one of torch.optim (default: AdamW)"},
                  {"device", "DEVICE", "cuda or cpu, whatever this machine has (default: cuda)"},
                  {"inexact", "", "as with exact=False"},
                  {"offload", "PLACE", "as with offload=: cpu, or any folder's name"},
                  json_option()},
      .example = "remate estimate Llama-3.1-8B --length 8192 --lora-rank 16 --budget 24GiB",
      .run = run_estimate};
}

}  // namespace remate::cli
