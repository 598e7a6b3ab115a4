#include "libtorch/layout.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include "libtorch/pointers.hpp"
#include "remate/libtorch.hpp"

namespace remate::libtorch {

Layout Layout::of(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.is_quantized() || tensor.is_nested() ||
      tensor.is_conj() || tensor.is_neg()) {
    throw UnsupportedError("Remate plans dense tensors, not a " + tensor.toString() +
                           " that is sparse, quantised, nested or lazily conjugated");
  }
  return {tensor.sizes().vec(), tensor.strides().vec(), tensor.storage_offset(),
          tensor.scalar_type(), tensor.device()};
}

Layout Layout::from_start() const {
  return {shape, strides, 0, dtype, device};
}

Bytes Layout::bytes() const {
  return static_cast<Bytes>(at::detail::computeStorageNbytes(shape, strides, elementSize(dtype)));
}

std::string Layout::text() const {
  return c10::str(dtype, at::IntArrayRef(shape), at::IntArrayRef(strides), device);
}

at::Tensor Layout::empty() const {
  return at::empty_strided(shape, strides, at::TensorOptions(dtype).device(device));
}

at::Tensor Layout::on(c10::Storage storage, Bytes shift) const {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, device));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                               c10::scalarTypeToTypeMeta(dtype));
  const auto item_bytes = static_cast<Bytes>(elementSize(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(shape), strides,
                                                      offset + shift / item_bytes);
  return tensor;
}

at::Tensor Layout::ghost(Bytes storage_bytes) const {
  const c10::Storage storage(c10::Storage::use_byte_size_t(), storage_bytes,
                             at::DataPtr(nullptr, device));
  at::Tensor tensor = on(storage);
  seal(storage);
  return tensor;
}

at::Tensor copy_storage(const at::Tensor& tensor) {
  const auto bytes = static_cast<Bytes>(tensor.storage().nbytes());
  const Layout whole{
      .shape = {bytes}, .strides = {1}, .dtype = at::kByte, .device = tensor.device()};
  return Layout::of(tensor).on(whole.on(tensor.storage()).clone().storage());
}

}  // namespace remate::libtorch
