#ifndef CARLS_KERNELS_SERVER_CATALOG_H_
#define CARLS_KERNELS_SERVER_CATALOG_H_

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/rows/budget.h"
#include "kernels/server/hosted_table.h"

namespace carls {

// A server's tables by name. None is ever dropped, so pointers stay good. Safe
// to call from many threads.
class Catalog {
 public:
  const std::shared_ptr<Budget>& budget() const { return budget_; }

  // Before the first Open, if the tables are to outlast the server.
  void set_log(WriteLog* log) { log_ = log; }
  // Adds a table whose name is new.
  void Adopt(std::unique_ptr<HostedTable> table);
  // The table of this name, which is created with `config` if there is none.
  absl::StatusOr<HostedTable*> Open(const std::string& name,
                                    absl::string_view config);
  // An `id` of 0 matches any.
  absl::StatusOr<HostedTable*> Find(const std::string& name, int64_t id) const;
  std::vector<HostedTable*> All() const;

 private:
  const std::shared_ptr<Budget> budget_ = std::make_shared<Budget>();
  WriteLog* log_ = nullptr;
  mutable absl::Mutex mutex_;
  std::map<std::string, std::unique_ptr<HostedTable>> tables_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace carls

#endif  // CARLS_KERNELS_SERVER_CATALOG_H_
