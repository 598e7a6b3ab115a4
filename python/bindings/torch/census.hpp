// A census is a quick walk over a model in each step, whose hashes show whether the model changed.
#pragma once

#include "tape/storages.hpp"
#include "tensors.hpp"

namespace remate::python {

struct Census {
  explicit Census(nb::handle model);

  // Returns the storages of the model's weights and buffers. `extra` tensors count as weights too.
  tape::Residents residents(nb::handle extra, bool is_sharded) const;

  tape::Key structure = 0;  // a hash of the modules, and of their tensors' sizes
  tape::Key modes = 0;      // a hash of which modules are training
  tape::Key gradients = 0;  // a hash of which parameters have a gradient
  Bytes gradient_bytes = 0;
  std::vector<nb::object> parameters, buffers;
};

}  // namespace remate::python
