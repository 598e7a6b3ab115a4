// The settings that choose an op's kernel, and so its rounding, besides its arguments.
#pragma once

#include "api.hpp"

namespace remate::python {

struct Settings {
  // Reading them all for each op would be slow.
  enum class Scope : std::uint8_t { elementwise, cpu, all };

  static std::shared_ptr<const Settings> now(Scope scope);

  std::vector<nb::object> values;
  tape::Key key = 0;
};

// Kernels can be repeated while it lives. It then puts the settings back.
class Repeating {
 public:
  Repeating();
  Repeating(const Repeating&) = delete;
  Repeating& operator=(const Repeating&) = delete;
  ~Repeating();

  static void apply(const Settings& settings);

 private:
  Unrecorded unrecorded_;
  With no_autocast_{torch().no_autocast};  // the recorded calls have their casts among them
  Repeating* outer_;
  std::vector<nb::object> original_, current_;
};

}  // namespace remate::python
