#include "libtorch/pointers.hpp"

#include <mutex>

#include "libtorch/layout.hpp"

namespace remate::libtorch {
namespace {

c10::Storage borrowed(const void* data, Bytes bytes, at::Device device) {
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes),
          at::DataPtr(const_cast<void*>(data), device)};
}

// libtorch calls a storage's materializer before it hands out a pointer that can write, and then
// removes it.
void move_to_copy(c10::StorageImpl* storage) {
  static std::mutex mutex;  // a kernel's threads may all ask at once
  const std::scoped_lock lock(mutex);
  at::DataPtr& data = storage->_mutable_data_ptr_no_checks();
  if (data.get_context() != nullptr) return;
  const auto bytes = static_cast<Bytes>(storage->nbytes());
  const Layout whole{.shape = {bytes}, .strides = {1}, .dtype = at::kByte, .device = data.device()};
  const at::Tensor copy = copy_storage(whole.on(borrowed(data.get(), bytes, data.device())));
  data = copy.storage().set_data_ptr(at::DataPtr(nullptr, whole.device));
}

}  // namespace

void seal(const c10::Storage& storage) {
  // Despite its name, this releases nothing.
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "data_ptr() goes behind the dispatcher, where Remate cannot record it: register that code "
      "as an op, with TORCH_LIBRARY and a kernel for the device, and call it through the "
      "dispatcher");
}

void unseal(const c10::Storage& storage) {
  storage.unsafeGetStorageImpl()->clear_data_ptr_access_error_msg_();
}

bool is_sealed(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->throw_on_immutable_data_ptr();
}

void fill(const c10::Storage& ghost, const at::Tensor& real) {
  const auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  const c10::Storage& storage = real.storage();
  unseal(ghost);
  ghost.set_data_ptr_noswap(
      {storage.mutable_data(), new c10::Storage(storage), release, real.device()});
}

Unsealed::Unsealed(const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || !is_sealed(tensor.storage())) continue;
    unseal(storages_.emplace_back(tensor.storage()));
  }
}

Unsealed::~Unsealed() {
  for (const c10::Storage& storage : storages_) seal(storage);
}

at::Tensor copy_on_write(const at::Tensor& real) {
  const Layout layout = Layout::of(real).from_start();
  const c10::Storage storage = borrowed(real.const_data_ptr(), layout.bytes(), layout.device);
  storage.unsafeGetStorageImpl()->set_materializer(move_to_copy);
  return layout.on(storage);
}

WriteWatch::WriteWatch(const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& tensor : tensors) {
    c10::StorageImpl* storage = storages_.emplace_back(tensor.storage()).unsafeGetStorageImpl();
    if (storage->has_materializer()) continue;
    storage->set_materializer([](c10::StorageImpl*) {});
    hooked_.push_back(tensor.storage());
  }
}

WriteWatch::~WriteWatch() {
  for (const c10::Storage& storage : hooked_) storage.unsafeGetStorageImpl()->clear_materializer();
}

std::vector<std::size_t> WriteWatch::written() const {
  std::vector<std::size_t> places;
  for (std::size_t at = 0; at < storages_.size(); ++at) {
    if (!storages_[at].unsafeGetStorageImpl()->has_materializer()) places.push_back(at);
  }
  return places;
}

}  // namespace remate::libtorch
