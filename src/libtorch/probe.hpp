// Runs each distinct op alone, on zeros. That gives its time, its workspace and its outputs' sizes.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "libtorch/call.hpp"
#include "libtorch/layout.hpp"

namespace remate::libtorch {

struct Finding {
  struct Output {
    Layout layout;
    Bytes storage_bytes = 0;
    std::optional<std::size_t> input;  // the one that it is, if the op works in place
  };

  torch::jit::Stack results;  // their tensors have no data
  std::vector<Output> outputs;
  double seconds = 0;
  Bytes workspace = 0;
};

class Prober {
 public:
  // `real` has, for each input, a tensor with data that may be read, or an undefined one.
  // Weights, buffers and random state stay as they are.
  const Finding& find(const Call& call, const Tensors& inputs, const Tensors& real,
                      at::Device device);

 private:
  std::map<std::string, Finding> findings_;
};

}  // namespace remate::libtorch
