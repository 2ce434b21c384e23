// What all bindings share. A Failure that leaves one is raised as what
// carls_lite._errors makes of its status.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "kernels/base/cancellation.h"
#include "kernels/base/threads.h"
#include "kernels/table/table.h"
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

enum class Work {
  kBrief,
  kLong,    // Ctrl-C ends it.
  kRemote,  // The same, and a fork does not wait for it.
};

// Runs `body` without the GIL, lends it a pool of threads, and raises its
// Failure. A fork waits for it, so that the child finds no lock taken.
// `cancellation` takes the place of Ctrl-C.
void RunOrRaise(Work work, absl::FunctionRef<void(const Threads&)> body,
                Cancellation* cancellation = nullptr);

// The same, and returns what `body` does.
template <class Body>
auto ResultOf(Work work, Body body, Cancellation* cancellation = nullptr) {
  using Result = std::invoke_result_t<Body, const Threads&>;
  if constexpr (std::is_void_v<Result>) {
    RunOrRaise(work, body, cancellation);
  } else {
    std::optional<Result> result;
    const auto keep = [&](auto& threads) { result.emplace(body(threads)); };
    RunOrRaise(work, keep, cancellation);
    return *std::move(result);
  }
}

// The same for a function, or a method, whose last argument is the threads.
template <class Function, class... Given>
auto RunAs(Work work, Function function, Given&&... given) {
  return ResultOf(work, [&](const Threads& threads) {
    return std::invoke(function, given..., threads);
  });
}

// Whether the calls of this thread leave half of the pool to others.
inline thread_local bool spares_threads = false;

// Loading TensorFlow's libraries maps in hundreds of megabytes of code that
// only its own runtime would use. Pages that are needed after all come back.
void ReleaseLibraryPages();

void BindFiles(py::module_& module);
void BindView(py::module_& module);
void BindTable(py::class_<View>& view);
void BindArchive(py::module_& module);
void BindServer(py::module_& module);

// Python's hold on a table.
class View {
 public:
  // With `cancellable`, Cancel takes the place of Ctrl-C.
  explicit View(std::shared_ptr<Table> table, bool cancellable = false)
      : table_(std::move(table)),
        cancellation_(cancellable ? std::make_unique<Cancellation>()
                                  : nullptr) {}

  const std::shared_ptr<Table>& table() const { return table_; }
  const TableOptions& options() const { return table_->options(); }
  Cancellation* cancellation() const { return cancellation_.get(); }
  // Ends the long calls that are under way, and any later ones.
  void Cancel() {
    if (cancellation_) cancellation_->Cancel();
  }

 private:
  std::shared_ptr<Table> table_;
  std::unique_ptr<Cancellation> cancellation_;
};

}  // namespace carls
