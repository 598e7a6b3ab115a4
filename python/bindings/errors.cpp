// C++ errors as Python exceptions.
#include <cstring>

#include "bindings.hpp"
#include "tape/cells.hpp"

namespace remate::python {
namespace {

// A file name in a message need not be UTF-8.
nb::object message_of(const Error& error) {
  return nb::steal(PyUnicode_DecodeUTF8(error.what(), std::strlen(error.what()), "replace"));
}

template <typename... Arguments>
void raise(nb::handle type, const Arguments&... arguments) {
  const nb::object exception = type(arguments...);
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BudgetError& error) {
    raise(nb::module_::import_("remate._errors").attr("BudgetError"), message_of(error),
          error.smallest_budget());
  } catch (const tape::Unsupported& error) {
    raise(nb::module_::import_("remate._errors").attr("UnsupportedError"), message_of(error));
  } catch (const FileError& error) {
    raise(PyExc_OSError, error.error_number(), message_of(error));
  } catch (const Error& error) {
    raise(PyExc_ValueError, message_of(error));
  }
}

}  // namespace

void bind_errors(nb::module_& /*module*/) {
  nb::register_exception_translator(translate);
}

}  // namespace remate::python
