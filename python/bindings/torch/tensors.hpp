// PyTorch's tensors and storages, as the tape sees them. Use these with function modes off.
#pragma once

#include <optional>

#include "api.hpp"

namespace remate::python {

// What a Place's type stands for.
struct ElementType {
  nb::object dtype;
  nb::object device;
  bool is_conjugate = false;
  bool is_negative = false;
  bool is_cpu = false;
  bool is_plain = false;  // neither quantised nor on the meta device
  bool is_complex = false;
  bool is_boolean = false;
  bool is_continuous = false;
  Bytes size = 0;
  tape::Key key = 0;
  nb::object prototype;  // an empty tensor
};

const ElementType& element_type_of(nb::handle tensor);
const ElementType& element_type(tape::Key key);

class TorchTensor : public tape::Tensor {
 public:
  // Returns nothing unless the tensor is plain, that is, fully described by a storage and a place.
  static std::optional<TorchTensor> if_plain(nb::handle tensor);
  // Adds to `parts` the dense tensors that hold the tensor's data. Returns whether it is plain.
  static bool add_parts(nb::handle tensor, std::vector<TorchTensor>& parts);

  explicit TorchTensor(nb::handle tensor);

  Bytes storage_bytes() const override;
  tape::BufferPtr hold() const override;
  std::shared_ptr<const tape::Storage> follow() const override;
  tape::WatchPtr watch(bool is_weight) const override;

  nb::object object;

 private:
  nb::object storage_;
};

class TorchBuffer : public tape::Buffer {
 public:
  explicit TorchBuffer(nb::object storage) : storage_(std::move(storage)) {}
  // Wraps a tensor that nothing else holds. Making views of a tensor is faster than of a storage.
  TorchBuffer(nb::object tensor, tape::Place place)
      : tensor_(std::move(tensor)), place_(std::move(place)) {}

  Bytes size() const override;
  bool is_shared() const override;
  tape::BufferPtr clone() const override;
  tape::Key digest() const override;

  const nb::object& storage() const;
  nb::object tensor_at(const tape::Place& place) const;

 private:
  mutable nb::object storage_;
  mutable nb::object address_;
  nb::object tensor_;
  tape::Place place_;
};

inline const TorchBuffer& as_torch(const tape::BufferPtr& buffer) {
  return static_cast<const TorchBuffer&>(*buffer);
}

nb::object tuple_of(const tape::Dimensions& numbers);
// A new tensor with this shape, strides and type.
nb::object filled_like(const tape::Place& place, std::optional<int> filler);
// Returns the tensor's size, or nothing for a sparse tensor or a subclass.
std::optional<Bytes> quick_bytes_of(nb::handle tensor);
// The tensor whose version a view shares.
nb::object base_of(nb::handle tensor);
std::int64_t version_of(nb::handle tensor);
// Returns a watch on the tensor's version that keeps the tensor alive.
tape::WatchPtr watch_on(nb::object tensor, std::int64_t version);
// Like `watch_on`, but the watch does not keep the tensor's memory. The result may be null.
tape::WatchPtr probe_on(nb::handle tensor, std::int64_t version);
nb::object weak_reference(nb::handle object);
// Returns None once the object has died.
nb::object referent_of(nb::handle reference);

}  // namespace remate::python
