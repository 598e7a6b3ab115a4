// What the schemas of ATen's ops do not say. The tape, the trace and libtorch all need it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace remate {

// The ops that read only their input's layout, each with the value that it fills in, if any. As
// they stand they would keep the input's storage needed.
const std::map<std::string, std::optional<int>>& aten_fillers();

struct AtenRule {
  // It writes to its arguments running_mean and running_var, unless a flag says that it is not
  // training. Its outputs do not depend on them.
  bool hides_statistics = false;
  // It chooses indices. A repeat that rounded differently would choose others, so it runs once.
  bool decides = false;
  // With dropout it draws from a state of its own, which cannot be rewound, so it runs once.
  bool has_own_random_state = false;
  // Its output shares the storage of its first argument, and it hides that from autograd.
  bool hides_view = false;
  // Its output is memory that nothing has written yet.
  bool only_allocates = false;
  // It reads a few elements of its first argument, which may be a whole dataset.
  bool picks = false;
  // Zeros are outside its domain, and on CUDA a failed check ends the context, so it is probed on
  // ones.
  bool rejects_zeros = false;
  // A library picks its algorithm by shape, so a smaller input can take a larger workspace.
  bool has_erratic_workspace = false;
  // The argument that it writes to although its schema does not say so, or nothing.
  std::string_view hidden_write;
};

// `kind` is the op's name without its namespace and overload, such as "add".
AtenRule aten_rule(std::string_view kind);

// Whether the ops in this namespace compute their results from their arguments and do no more than
// their schemas say, so that they may be repeated. Any other library's may do anything.
bool is_pure_library(std::string_view name);

}  // namespace remate
