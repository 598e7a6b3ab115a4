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

  // A tensor for the dispatcher and autograd like any other, whose storage holds no memory.
  at::Tensor ghost(Bytes storage_bytes) const;
};

// Views are rebuilt on the copy, so it keeps the strides and any gaps.
at::Tensor copy_storage(const at::Tensor& tensor);

}  // namespace remate::libtorch
