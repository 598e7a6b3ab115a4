// The settings that choose an op's kernel, and so its rounding, besides its arguments.
#pragma once

#include "api.hpp"

namespace remate::python {

struct Settings {
  // Which settings can bear on an op. Reading all of them for each op would be slow.
  enum class Scope : std::uint8_t { elementwise, cpu, all };

  static std::shared_ptr<const Settings> now(Scope scope);

  std::vector<nb::object> values;
  tape::Key key = 0;
};

// The scope in which kernels are repeated, with modes and autocast off. `apply` switches to a
// call's recorded settings, and the destructor puts the original ones back.
class Repeating {
 public:
  Repeating();
  Repeating(const Repeating&) = delete;
  Repeating& operator=(const Repeating&) = delete;
  ~Repeating();

  static void apply(const Settings& settings);

 private:
  Unrecorded unrecorded_;
  With no_autocast_{torch().no_autocast};  // the recorded calls already include the casts
  Repeating* outer_;
  std::vector<nb::object> original_, current_;
};

}  // namespace remate::python
