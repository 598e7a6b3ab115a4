// A quick look at a model, in each step, to learn whether it is still as it was.
#pragma once

#include "tape/storages.hpp"
#include "tensors.hpp"

namespace remate::python {

struct Census {
  explicit Census(nb::handle model);

  // `extra` are more tensors that count as weights.
  tape::Residents residents(nb::handle extra, bool is_sharded) const;

  tape::Key structure = 0;  // its modules, and its tensors' sizes
  tape::Key modes = 0;      // which modules are training
  tape::Key gradients = 0;  // which parameters have one
  Bytes gradient_bytes = 0;
  std::vector<nb::object> parameters, buffers;
};

}  // namespace remate::python
