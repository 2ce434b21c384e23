#pragma once

#include <memory>
#include <optional>
#include <string>

#include "kernels/base/cancellation.h"
#include "kernels/python/bridge.h"
#include "kernels/remote/remote_store.h"
#include "kernels/server/hosted_table.h"

namespace carls {

using Floats = py::array_t<float, py::array::c_style>;
// A flat array of keys, and the row splits that make lists of them.
using ListsArgument = std::pair<py::array, std::vector<int64_t>>;

// The reads of a table in this process or on a server, over NumPy arrays.
class View {
 public:
  // With `cancellable`, Cancel takes the place of Ctrl-C.
  explicit View(std::shared_ptr<HostedTable> table, bool cancellable = false);
  View(TableOptions options, std::unique_ptr<RemoteStore> store);
  View(View&&) = default;
  ~View();

  const TableOptions& options() const { return *options_; }
  const std::shared_ptr<HostedTable>& hosted() const { return hosted_; }
  // Ends the long reads that are under way, and any later ones.
  void Cancel();

  py::dict Describe();
  Floats Lookup(const py::array& keys, bool initial_values);
  // A key without a row reads as NaN.
  Floats Stored(const py::array& keys);
  Floats Pool(const ListsArgument& lists, const std::optional<Floats>& weights,
              const std::string& combiner, bool initial_values);
  py::array_t<int64_t> Counts(const py::array& keys);
  // `filters` has lists under the names of SearchRequest's fields. With "own",
  // the queries are those keys' rows.
  py::tuple Search(const Floats& queries, int64_t k, std::optional<bool> cosine,
                   float recall, bool popular, const py::dict& filters);
  Floats Score(const Floats& queries, const ListsArgument& lists,
               std::optional<bool> cosine);
  py::tuple MostCommon(int64_t n);
  void BuildIndex();

 private:
  template <class Call>
  void Run(Call&& call, bool may_be_long = false);
  OwnedKeys Read(absl::string_view name, const py::array& keys) const;
  size_t CountQueries(const Floats& queries) const;
  Floats NewRows(size_t count) const;

  std::shared_ptr<HostedTable> hosted_;
  std::unique_ptr<RemoteStore> remote_;
  std::shared_ptr<const TableOptions> options_;
  std::unique_ptr<Cancellation> cancellation_;
};

}  // namespace carls
