#include "settings.hpp"

#include <nanobind/stl/array.h>

#include <array>
#include <utility>

namespace remate::python {
namespace {

struct Accessors {
  Accessors() {
    for (const nb::handle pair : torch().native.attr("SETTINGS")) {
      getters.emplace_back(pair[0]);
      setters.emplace_back(pair[1]);
    }
  }

  std::vector<nb::object> getters, setters;
  using Counts = std::array<std::size_t, 3>;
  Counts counts = nb::cast<Counts>(torch().native.attr("SETTING_COUNTS"));
  std::array<std::shared_ptr<const Settings>, 3> latest;
};

Accessors& accessors() {
  static auto* const all = new Accessors;
  return *all;
}

bool is_same(nb::handle one, nb::handle other) {
  return one.is(other) || one.equal(other);
}

thread_local Repeating* innermost = nullptr;

}  // namespace

std::shared_ptr<const Settings> Settings::now(Scope scope) {
  Accessors& all = accessors();
  const auto which = static_cast<std::size_t>(scope);
  const std::size_t count = all.counts[which];
  std::shared_ptr<const Settings> latest = all.latest[which];
  std::size_t same = 0;
  while (latest && same < count && is_same(latest->values[same], all.getters[same]())) ++same;
  if (same == count) return latest;
  Settings read;
  for (std::size_t at = 0; at < count; ++at) {
    read.values.push_back(all.getters[at]());
    read.key = tape::mix(read.key, tape::key_of(nb::repr(read.values.back()).c_str()));
  }
  return all.latest[which] = std::make_shared<const Settings>(std::move(read));
}

Repeating::Repeating() : outer_(std::exchange(innermost, this)) {}

Repeating::~Repeating() {
  innermost = outer_;
  for (std::size_t at = 0; at < original_.size(); ++at) {
    if (original_[at].is(current_[at])) continue;
    insist_on(
        [&] { return PyObject_CallOneArg(accessors().setters[at].ptr(), original_[at].ptr()); });
  }
}

void Repeating::apply(const Settings& settings) {
  Repeating& scope = *innermost;
  for (std::size_t at = 0; at < settings.values.size(); ++at) {
    if (at == scope.current_.size()) {
      scope.current_.push_back(scope.original_.emplace_back(accessors().getters[at]()));
    }
    if (is_same(scope.current_[at], settings.values[at])) continue;
    scope.current_[at] = settings.values[at];
    accessors().setters[at](settings.values[at]);
  }
}

}  // namespace remate::python
