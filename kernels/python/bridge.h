// What all bindings share.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "pybind11/numpy.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"

namespace carls {

namespace py = pybind11;

// Raises what carls_lite._errors makes of a status, unless that is OK.
inline void Raise(const absl::Status& status) {
  if (status.ok()) return;
  const py::object error =
      py::module_::import("carls_lite._errors")
          .attr("from_status")(absl::StatusCodeToString(status.code()),
                               py::bytes(std::string(status.message())));
  py::set_error(py::type::handle_of(error), error);
  throw py::error_already_set();
}

template <class T>
T ValueOf(absl::StatusOr<T> result) {
  Raise(result.status());
  return *std::move(result);
}

template <class Body>
auto WithoutGil(const Body& body) {
  const py::gil_scoped_release release;
  return body();
}

void BindFiles(py::module_& module);
void BindView(py::module_& module);
void BindServer(py::module_& module);

}  // namespace carls
