// What all bindings share. A Failure that leaves one is raised as what
// carls_lite._errors makes of its status.
#pragma once

#include "kernels/table/failure.h"
#include "pybind11/numpy.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"

namespace carls {

namespace py = pybind11;
class View;

template <class Body>
auto WithoutGil(const Body& body) {
  const py::gil_scoped_release release;
  return body();
}

void BindFiles(py::module_& module);
void BindView(py::module_& module);
void BindTable(py::class_<View>& view);
void BindArchive(py::module_& module);
void BindServer(py::module_& module);

}  // namespace carls
