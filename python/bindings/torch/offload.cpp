// The offloader, and the file that holds what it moves.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "offload/chunks.hpp"
#include "offload/file.hpp"
#include "tape/offloader.hpp"
#include "tensors.hpp"

namespace remate::python {
namespace {

using namespace nb::literals;

class TorchMover : public tape::Mover {
 public:
  explicit TorchMover(nb::object mover) : mover_(std::move(mover)) {}

  void begin_store() override { call("begin_store"_name); }
  void finish_store() override { call("finish_store"_name); }
  void begin_load() override { call("begin_load"_name); }
  void finish_load() override { call("finish_load"_name); }
  void restore() override { call("restore"_name); }

 private:
  void call(nb::handle name) const {
    const Unobserved unobserved;
    mover_.attr(name)();
  }

  nb::object mover_;
};

std::byte* at_address(std::uintptr_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

std::vector<tape::StorageId> ids_of(const std::vector<std::uintptr_t>& addresses) {
  std::vector<tape::StorageId> ids(addresses.size());
  std::ranges::transform(addresses, ids.begin(), at_address);
  return ids;
}

void bind_file(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<Bandwidth>(module, "Bandwidth")
      .def(nb::init<double, double, double, double>(), "load"_a, "store"_a, "release"_a,
           "latency"_a)
      .def_ro("load", &Bandwidth::load)
      .def_ro("store", &Bandwidth::store);
  nb::class_<OffloadFile>(module, "OffloadFile")
      .def(nb::init<std::filesystem::path>(), "folder"_a)
      .def_prop_ro("is_in_memory", &OffloadFile::is_in_memory)
      .def("reserve", &OffloadFile::reserve, "bytes"_a, "count"_a)
      .def("expect", &OffloadFile::expect, "bytes"_a);
  nb::class_<Extent>(module, "Extent")
      .def(nb::init<std::shared_ptr<OffloadFile>, Bytes, std::uintptr_t>(), "file"_a, "size"_a,
           "model"_a)
      .def_prop_ro("address",
                   [](const Extent& self) { return reinterpret_cast<std::uintptr_t>(self.data()); })
      .def_prop_ro("is_in", &Extent::is_in)
      .def(
          "begin_write",
          [](Extent& self, std::uintptr_t source) { self.begin_write(at_address(source)); },
          "source"_a)
      .def(
          "finish_write",
          [](Extent& self, std::uintptr_t source) { self.finish_write(at_address(source)); },
          "source"_a, without_gil)
      .def("begin_release", &Extent::begin_release)
      .def("begin_load", &Extent::begin_load, "for_writing"_a)
      .def("wait", &Extent::wait, without_gil)
      .def("enter", &Extent::enter)
      .def("release", &Extent::release, without_gil)
      .def(
          "read", [](Extent& self, std::uintptr_t target) { self.read(at_address(target)); },
          "target"_a, without_gil);
  module.def("measure_bandwidth", &measure_bandwidth, "file"_a, "bytes"_a);
  module.def(
      "page_out", [](std::uintptr_t address, Bytes size) { page_out(at_address(address), size); },
      "address"_a, "size"_a);
}

}  // namespace

// A weight is known by the `id` of its storage, and optimizer state by 0.
void bind_torch_offload(nb::module_& module) {
  using tape::Movables;
  using tape::Offloader;
  bind_file(module);
  module.attr("LEAST_MOVED_BYTES") = tape::least_moved_bytes;
  module.def("update_chunks", &update_chunks, "groups"_a, "least_bytes"_a);
  nb::class_<Movables>(module, "Movables")
      .def(nb::init<>())
      .def_rw("bandwidth", &Movables::bandwidth)
      .def(
          "add_resident",
          [](Movables& self, const std::string& name, std::uintptr_t weight, Bytes bytes) {
            self.residents.push_back({name, at_address(weight), bytes});
            return self.residents.size() - 1;
          },
          "name"_a, "weight"_a, "bytes"_a)
      .def(
          "add_update",
          [](Movables& self, const std::vector<std::size_t>& residents, double seconds,
             Bytes workspace) {
            self.updates.push_back({residents, seconds, workspace});
            return self.updates.size() - 1;
          },
          "residents"_a, "seconds"_a, "workspace"_a);
  nb::class_<Offloader>(module, "Offloader")
      .def(
          "__init__",
          [](Offloader* self, const nb::callable& mover_for) {
            new (self) Offloader([mover_for](const tape::Buffer& buffer) {
              const Unobserved unobserved;
              return std::make_unique<TorchMover>(
                  mover_for(static_cast<const TorchBuffer&>(buffer).storage()));
            });
          },
          "mover_for"_a)
      .def(
          "set_residents",
          [](Offloader& self, const Movables& movables, const std::vector<nb::object>& movers) {
            std::vector<std::unique_ptr<tape::Mover>> own;
            own.reserve(movers.size());
            for (const nb::object& each : movers) own.push_back(std::make_unique<TorchMover>(each));
            self.set_residents(std::make_shared<const Movables>(movables), std::move(own));
          },
          "movables"_a, "movers"_a)
      .def(
          "use",
          [](Offloader& self, const std::vector<std::uintptr_t>& weights) {
            self.give_back(ids_of(weights));
            self.borrow(ids_of(weights));
          },
          "weights"_a)
      .def("begin_update", &Offloader::begin_update, "update"_a)
      .def("end_update", &Offloader::end_update, "update"_a)
      .def("settle", &Offloader::settle)
      .def("clear", [](Offloader& self) { self.follow(nullptr, 0); })
      .def("sweep", nb::overload_cast<>(&Offloader::sweep));
}

}  // namespace remate::python
