#include "errors.h"

#include <pybind11/stl.h>
#include <rankwise/error.h>

#include <cerrno>
#include <filesystem>

namespace rankwise::python {
namespace {

py::handle errors;  // The module, never released.

py::object text_of(const std::exception& error) { return decode_text(error.what()); }

void raise(const char* name, const Error& error) {
  const py::object type = errors.attr(name);
  py::set_error(type, type(text_of(error), error.ranks()));
}

}  // namespace

py::object decode_text(std::string_view text) {
  return py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

void register_errors() {
  errors = py::module_::import("rankwise._errors").release();
  py::register_local_exception_translator(translate);
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (Interrupt& interrupt) {
    interrupt.error.restore();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const MismatchError& error) {
    raise("MismatchError", error);
  } catch (const PeerLostError& error) {
    raise("PeerLostError", error);
  } catch (const TimeoutError& error) {
    raise("TimeoutError", error);
  } catch (const AbortedError& error) {
    raise("AbortedError", error);
  } catch (const RendezvousError& error) {
    raise("RendezvousError", error);
  } catch (const Error& error) {
    raise("Error", error);
  } catch (const DTypeError& error) {
    py::set_error(PyExc_TypeError, text_of(error));
  } catch (const std::invalid_argument& error) {
    py::set_error(PyExc_ValueError, text_of(error));
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    raise("Error", Error(error.what()));
  }
}

}  // namespace rankwise::python
