// What the schemas of ATen's ops do not say. The tape, the trace and libtorch all need it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace remate {

// The ops that read only their input's layout, each with the value that it fills in, if any. Left
// as they are, they would keep the input's storage alive.
const std::map<std::string, std::optional<int>>& aten_fillers();

struct AtenRule {
  // The op writes to its arguments running_mean and running_var, unless a flag says that it is not
  // training. Its outputs do not depend on them.
  bool hides_statistics = false;
  // The op chooses indices. A repeat that rounded differently could choose others, so it runs once.
  bool decides = false;
  // With dropout the op draws from its own state, which cannot be rewound, so it runs once.
  bool has_own_random_state = false;
  // The output shares the first argument's storage, and the op hides that from autograd.
  bool hides_view = false;
  // The output is memory that nothing has written yet.
  bool only_allocates = false;
  // The op reads a few elements of its first argument, which may be a whole dataset.
  bool picks = false;
  // The op hands one element to the host's code.
  bool reads_value = false;
  // Zeros are outside the op's domain, and on CUDA a failed check ends the context, so it is probed
  // on ones.
  bool rejects_zeros = false;
  // A library picks the op's algorithm by shape, so a smaller input can take a larger workspace.
  bool has_erratic_workspace = false;
  // The argument that the op writes to although its schema does not say so, or empty.
  std::string_view hidden_write;
};

// `kind` is the op's name without its namespace and overload, such as "add".
AtenRule aten_rule(std::string_view kind);

// Whether the ops in this namespace compute their results from their arguments and do no more than
// their schemas say, so that they may be repeated. Any other library's may do anything.
bool is_pure_library(std::string_view name);

}  // namespace remate
