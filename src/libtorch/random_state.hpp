// Where some generators stood at one moment.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace remate::libtorch {

class RandomState {
 public:
  explicit RandomState(const std::vector<at::Generator>& generators) {
    for (const at::Generator& generator : generators)
      saved_.push_back({generator, generator.clone()});
  }

  void restore() const {
    for (Saved each : saved_) each.generator.set_state(each.copy.get_state());
  }

  bool is_current() const {
    return std::ranges::all_of(saved_, [](const Saved& each) {
      return each.generator.get_state().equal(each.copy.get_state());
    });
  }

 private:
  struct Saved {
    at::Generator generator;
    at::Generator copy;  // unlike a state tensor, it takes no tensor memory
  };

  std::vector<Saved> saved_;
};

}  // namespace remate::libtorch
