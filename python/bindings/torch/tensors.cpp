#include "tensors.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <deque>

namespace remate::python {
namespace {

std::deque<ElementType>& element_types() {
  static auto* const types = new std::deque<ElementType>;
  return *types;
}

tape::Dimensions dimensions_in(const nb::object& tuple) {
  tape::Dimensions numbers(PyTuple_GET_SIZE(tuple.ptr()));
  for (std::size_t at = 0; at < numbers.size(); ++at) {
    numbers.set(at, nb::cast<std::int64_t>(nb::handle(PyTuple_GET_ITEM(tuple.ptr(), at))));
  }
  return numbers;
}

const ElementType& add_element_type(ElementType type) {
  const Unobserved unobserved;
  const nb::object facts = torch().native.attr("describe_type")(type.dtype, type.device);
  type.is_plain = is_true(facts.attr("is_plain"));
  type.is_complex = is_true(type.dtype.attr("is_complex"));
  type.is_boolean = is_true(facts.attr("is_boolean"));
  type.is_continuous = type.is_complex || is_true(type.dtype.attr("is_floating_point"));
  type.size = nb::cast<Bytes>(type.dtype.attr("itemsize"));
  type.prototype = facts.attr("prototype");
  type.key = tape::mix(tape::key_of(nb::cast<std::string>(facts.attr("name"))),
                       2 * type.is_conjugate + type.is_negative);
  return element_types().emplace_back(std::move(type));
}

class TorchStorage : public tape::Storage {
 public:
  // PyTorch keeps a storage's Python object for as long as any tensor uses the storage.
  explicit TorchStorage(nb::handle storage) : reference_(weak_reference(storage)) {}

  bool is_alive() const override { return !referent_of(reference_).is_none(); }

  tape::BufferPtr hold() const override {
    nb::object storage = referent_of(reference_);
    return storage.is_none() ? nullptr : std::make_shared<TorchBuffer>(std::move(storage));
  }

 private:
  nb::object reference_;
};

class VersionWatch : public tape::Watch {
 public:
  VersionWatch(nb::object tensor, std::int64_t version)
      : tensor_(std::move(tensor)), version_(version) {}

  bool has_changed() const override { return version_of(tensor_) != version_; }

 private:
  nb::object tensor_;
  std::int64_t version_;
};

}  // namespace

const ElementType& element_type_of(nb::handle tensor) {
  nb::object dtype = tensor.attr("dtype"_name);
  const bool is_cpu = is_true(tensor.attr("is_cpu"_name));
  const bool is_negative = is_true(tensor.attr("is_neg"_name)());
  const auto device = [&] { return nb::object(tensor.attr("device"_name)); };
  const auto is_conjugate = [&] { return is_true(tensor.attr("is_conj"_name)()); };
  // The loop uses an index, since another thread may add a type during a call into Python.
  for (std::size_t at = 0; at < element_types().size(); ++at) {  // NOLINT(modernize-loop-convert)
    const ElementType& type = element_types()[at];
    if (type.dtype.is(dtype) && type.is_cpu == is_cpu && type.is_negative == is_negative &&
        (is_cpu || type.device.equal(device())) &&
        (!type.is_complex || type.is_conjugate == is_conjugate())) {
      return type;
    }
  }
  return add_element_type({std::move(dtype), device(), is_conjugate(), is_negative, is_cpu});
}

const ElementType& element_type(tape::Key key) {
  return *std::ranges::find(element_types(), key, &ElementType::key);
}

TorchTensor::TorchTensor(nb::handle tensor)
    : object(nb::borrow(tensor)), storage_(tensor.attr("untyped_storage"_name)()) {
  const ElementType& type = element_type_of(tensor);
  storage = storage_.ptr();
  // A lazy parameter refuses `.shape`, but answers `.size()`.
  place.shape = dimensions_in(is_usual(tensor) ? tensor.attr("shape"_name) : tensor.attr("size")());
  place.strides = dimensions_in(tensor.attr("stride"_name)());
  place.offset = nb::cast<std::int64_t>(tensor.attr("storage_offset"_name)());
  place.type = type.key;
  bytes = type.size;
  for (const std::int64_t size : place.shape) bytes *= size;
  is_parameter = PyObject_TypeCheck(tensor.ptr(),
                                    reinterpret_cast<PyTypeObject*>(torch().parameter_type.ptr()));
  needs_gradient = is_true(tensor.attr("requires_grad"_name));
  is_boolean = type.is_boolean;
  is_continuous = type.is_continuous;
}

std::optional<TorchTensor> TorchTensor::if_plain(nb::handle tensor) {
  if (!is_usual(tensor) && !is_true(torch().native.attr("is_plain")(tensor))) return std::nullopt;
  try {
    TorchTensor found(tensor);
    if (element_type(found.place.type).is_plain) return found;
  } catch (const nb::python_error& error) {  // a sparse or nested tensor has no storage or no shape
    if (!error.matches(PyExc_RuntimeError)) throw;
  }
  return std::nullopt;
}

bool TorchTensor::add_parts(nb::handle tensor, std::vector<TorchTensor>& parts) {
  if (std::optional<TorchTensor> plain = if_plain(tensor)) {
    parts.push_back(std::move(*plain));
    return true;
  }
  for (const nb::handle part : torch().native.attr("dense_parts")(tensor)) parts.emplace_back(part);
  return false;
}

Bytes TorchTensor::storage_bytes() const {
  return nb::cast<Bytes>(storage_.attr("nbytes"_name)());
}

tape::BufferPtr TorchTensor::hold() const {
  return std::make_shared<TorchBuffer>(storage_);
}

std::shared_ptr<const tape::Storage> TorchTensor::follow() const {
  return std::make_shared<TorchStorage>(storage_);
}

tape::WatchPtr TorchTensor::watch(bool is_weight) const {
  const std::int64_t version = version_of(object);
  return is_weight ? watch_on(base_of(object), version) : probe_on(object, version);
}

const nb::object& TorchBuffer::storage() const {
  if (!storage_) storage_ = tensor_.attr("untyped_storage"_name)();
  return storage_;
}

Bytes TorchBuffer::size() const {
  return nb::cast<Bytes>(storage().attr("nbytes"_name)());
}

bool TorchBuffer::is_shared() const {
  if (!address_) address_ = storage().attr("_cdata"_name);
  return nb::cast<int>(torch().use_count(address_)) > 1;
}

tape::BufferPtr TorchBuffer::clone() const {
  const Unrecorded unrecorded;
  return std::make_shared<TorchBuffer>(storage().attr("clone")());
}

tape::Key TorchBuffer::digest() const {
  const Unobserved unobserved;
  return nb::cast<std::int64_t>(torch().native.attr("digest_of")(storage()));
}

nb::object TorchBuffer::tensor_at(const tape::Place& place) const {
  if (tensor_ && place == place_) return tensor_;
  const nb::object shape = tuple_of(place.shape), strides = tuple_of(place.strides);
  if (tensor_ && place.type == place_.type) {
    return tensor_.attr("as_strided"_name)(shape, strides, place.offset);
  }
  const ElementType& type = element_type(place.type);
  nb::object tensor = type.prototype.attr("new"_name)();
  tensor.attr("set_"_name)(storage(), place.offset, shape, strides);
  if (type.is_conjugate) tensor = tensor.attr("conj")();
  return type.is_negative ? torch().native.attr("negative_view")(tensor) : tensor;
}

nb::object tuple_of(const tape::Dimensions& numbers) {
  nb::object tuple = checked(PyTuple_New(numbers.size()));
  for (std::size_t at = 0; at < numbers.size(); ++at) {
    PyTuple_SET_ITEM(tuple.ptr(), at, checked(PyLong_FromLongLong(numbers[at])).release().ptr());
  }
  return tuple;
}

nb::object filled_like(const tape::Place& place, std::optional<int> filler) {
  nb::object tensor =
      element_type(place.type)
          .prototype.attr("new_empty_strided"_name)(tuple_of(place.shape), tuple_of(place.strides));
  if (filler) tensor.attr("fill_"_name)(*filler);
  return tensor;
}

std::optional<Bytes> quick_bytes_of(nb::handle tensor) {
  try {
    if (is_usual(tensor)) return nb::cast<Bytes>(tensor.attr("nbytes"_name));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
  }
  return std::nullopt;
}

nb::object base_of(nb::handle tensor) {
  nb::object base = tensor.attr("_base"_name);
  return base.is_none() ? nb::borrow(tensor) : base;
}

std::int64_t version_of(nb::handle tensor) {
  try {
    return nb::cast<std::int64_t>(tensor.attr("_version"_name));
  } catch (const nb::python_error& error) {  // an inference tensor has none
    if (!error.matches(PyExc_RuntimeError)) throw;
    return 0;
  }
}

tape::WatchPtr watch_on(nb::object tensor, std::int64_t version) {
  return std::make_shared<VersionWatch>(std::move(tensor), version);
}

tape::WatchPtr probe_on(nb::handle tensor, std::int64_t version) {
  const Unobserved unobserved;
  const nb::object probe = torch().native.attr("version_probe")(tensor);
  return probe.is_none() ? nullptr : watch_on(probe, version);
}

nb::object weak_reference(nb::handle object) {
  return checked(PyWeakref_NewRef(object.ptr(), nullptr));
}

nb::object referent_of(nb::handle reference) {
  return reference();
}

}  // namespace remate::python
