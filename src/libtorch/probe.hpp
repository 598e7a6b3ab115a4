// Runs each distinct op alone, on made-up inputs. That gives its time, its workspace and its
// outputs' sizes, and shows what a foreign op does that its schema leaves out.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "libtorch/call.hpp"
#include "libtorch/layout.hpp"

namespace remate::libtorch {

// What probing one call found.
struct Finding {
  struct Output {
    Layout layout;
    Bytes storage_bytes = 0;
    std::optional<std::size_t> input;  // the input that this output is, if the op works in place
    std::optional<std::size_t> twin;   // the earlier output whose storage it shares
  };

  torch::jit::Stack results;  // their tensors have no data
  std::vector<Output> outputs;
  double seconds = 0;
  Bytes workspace = 0;
  std::vector<std::size_t> writes;  // positions of the inputs written, declared or not
  bool is_repeatable = true;        // two runs of a foreign op gave the same bytes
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
