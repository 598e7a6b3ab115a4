// How a tensor lies in its storage.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "remate/graph.hpp"

namespace remate::libtorch {

struct Layout {
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  std::int64_t offset = 0;  // in elements
  at::ScalarType dtype = at::kFloat;
  at::Device device = at::kCPU;

  static Layout of(const at::Tensor& tensor);  // throws UnsupportedError unless it is dense

  bool operator==(const Layout&) const = default;

  Layout from_start() const;  // with no offset
  Bytes bytes() const;        // from its first element to its last
  std::string text() const;   // the offset is left out

  at::Tensor empty() const;
  at::Tensor on(c10::Storage storage, Bytes shift = 0) const;

  // Makes a *ghost*: a tensor whose storage has a size but no memory. The dispatcher and autograd
  // treat it like any other, so a step can be captured on ghosts without running.
  at::Tensor ghost(Bytes storage_bytes) const;
};

// Copies the tensor's whole storage, with its strides and gaps, so that views can be rebuilt on it.
at::Tensor copy_storage(const at::Tensor& tensor);

}  // namespace remate::libtorch
