// Records the calls that reach the dispatcher below autograd, and answers them without data.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <map>
#include <string>

#include "libtorch/layout.hpp"
#include "libtorch/probe.hpp"
#include "libtorch/trace.hpp"

namespace remate::libtorch {

class Recorder {
 public:
  Recorder(Trace& trace, Prober& prober, at::Device device)
      : trace_(trace), prober_(prober), device_(device) {}
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  // Returns the ghost that stands for a tensor of the batch. Add the batch before any weight.
  at::Tensor add_batch(const at::Tensor& tensor);
  // The weight's data pointer throws while the recorder lives, since a plan would miss its use.
  void add_weight(const std::string& name, const at::Tensor& tensor);

  // Every op that the function calls on this thread is recorded instead of run.
  void record(Phase phase, const std::function<void()>& function);

  ValueId value_of(const at::Tensor& tensor);

  // Returns the gradient's value, copied if it lacks the weight's layout or a storage of its own.
  ValueId own_gradient(const at::Tensor& gradient, const at::Tensor& weight);

  // A hash that is equal for two captures with the same calls so far, on the same constants.
  std::int64_t signature() const;

  // The storages of the ghosts that were made in the step and still exist, by their values.
  std::map<ValueId, c10::Storage> living_ghosts() const;

  void intercept(const c10::OperatorHandle& op, torch::jit::Stack& stack);

 private:
  // A root is the first tensor that was seen on a storage. All others are rebuilt as views of it.
  struct Root {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // keeps the address from being reused
    ValueId value = 0;
    Layout layout;
    at::Tensor real;  // the tensor with data, if the root is resident
    std::string layer;
    bool is_constant = false;
    std::optional<std::size_t> number;  // a hash of its value, if it is a constant with one element
    bool is_gradient = false;
    bool is_read = false;  // read other than as a BatchNorm's running statistic
    bool is_written = false;
    bool is_sealed = false;  // this recorder sealed the storage, and will unseal it
    std::optional<NodeId> last_advance;

    void seal_real();
  };

  Root& add_root(const at::Tensor& tensor, ValueId value);
  Root& add_resident(const std::string& name, const at::Tensor& tensor);
  void sign(const Call& call, const Tensors& inputs);
  Root& root_of(const at::Tensor& tensor);
  at::Tensor real_for(const Call& call, const at::Tensor& tensor);
  const Finding& probe(const Call& call, const Tensors& inputs);
  NodeRecord describe(const Call& call, const Tensors& inputs, const Finding& finding);
  torch::jit::Stack add_call(const Call& call, const Tensors& inputs);
  bool add_comparison(const Call& call, const Tensors& inputs);

  Trace& trace_;
  Prober& prober_;
  at::Device device_;
  std::size_t signature_ = 0;
  Phase phase_ = Phase::forward;
  std::string layer_;  // of the weight that was read last
  std::map<const c10::StorageImpl*, Root> roots_;
};

}  // namespace remate::libtorch
