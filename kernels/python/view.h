#pragma once

#include <memory>
#include <utility>

#include "kernels/base/cancellation.h"
#include "kernels/table/table.h"

namespace carls {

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
