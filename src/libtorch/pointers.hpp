// Forbids or notices what code does through a tensor's data pointer, behind the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace remate::libtorch {

// Asking a sealed storage for its data pointer throws an error that says what to do instead.
void seal(const c10::Storage& storage);
void unseal(const c10::Storage& storage);
bool is_sealed(const c10::Storage& storage);

// Gives a ghost's storage the memory of `real`, which it keeps alive.
void fill(const c10::Storage& ghost, const at::Tensor& real);

// Unseals these tensors for the life of this object. Undefined tensors are skipped.
class Unsealed {
 public:
  explicit Unsealed(const std::vector<at::Tensor>& tensors);
  Unsealed(const Unsealed&) = delete;
  Unsealed& operator=(const Unsealed&) = delete;
  ~Unsealed();

 private:
  std::vector<c10::Storage> storages_;
};

// A tensor that reads the memory of `real`, which must outlive it, and moves to a copy as soon as
// anything asks for a pointer that can write.
at::Tensor copy_on_write(const at::Tensor& real);

// Notices which tensors are asked for a pointer that can write. Comparing values would miss a
// write that happens to change nothing, such as scaling zeros or clamping what is in range.
class WriteWatch {
 public:
  explicit WriteWatch(const std::vector<at::Tensor>& tensors);
  WriteWatch(const WriteWatch&) = delete;
  WriteWatch& operator=(const WriteWatch&) = delete;
  ~WriteWatch();

  std::vector<std::size_t> written() const;  // positions in `tensors`

 private:
  std::vector<c10::Storage> storages_;
  std::vector<c10::Storage> hooked_;  // the storages that had no materializer before this watch
};

}  // namespace remate::libtorch
