#ifndef CARLS_KERNELS_SERVER_DATA_DIRECTORY_H_
#define CARLS_KERNELS_SERVER_DATA_DIRECTORY_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/threads.h"
#include "kernels/rows/budget.h"
#include "kernels/server/hosted_table.h"

namespace carls {

// Where a server keeps its tables: for each, what Table.save would write, and a
// ledger. One DataDirectory at a time, in any process, has a directory.
class DataDirectory {
 public:
  // Creates the directory if need be.
  static absl::StatusOr<std::unique_ptr<DataDirectory>> Open(
      const std::string& path);
  DataDirectory(const DataDirectory&) = delete;
  DataDirectory& operator=(const DataDirectory&) = delete;
  ~DataDirectory();

  // All tables or none. An error names the file.
  absl::StatusOr<std::vector<std::unique_ptr<HostedTable>>> Load(
      const std::shared_ptr<Budget>& budget, const Threads& threads) const;

  absl::Status SaveIfChanged(HostedTable& table, const Threads& threads) const;

 private:
  DataDirectory(std::string path, int lock)
      : path_(std::move(path)), lock_(lock) {}

  // The path of a table's files, less their endings.
  std::string StemOf(absl::string_view name) const;
  absl::StatusOr<std::unique_ptr<HostedTable>> LoadTable(
      const std::string& file, std::shared_ptr<Budget> budget,
      const Threads& threads) const;

  const std::string path_;
  const int lock_;
};

}  // namespace carls

#endif  // CARLS_KERNELS_SERVER_DATA_DIRECTORY_H_
