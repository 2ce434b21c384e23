// The files of a server's log. docs/file-format.md defines their bytes.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/format/records.h"
#include "kernels/server/ledger.h"

namespace carls {

// One write. The ledger's position is the entry's number.
struct LogEntry {
  std::string table;
  Ledger ledger;
  // Set if it holds a step's gradients in place of rows.
  std::optional<float> step_scale = {};
  // As in calls::Apply.
  float rate_factor = 1;
  float decay = 0;
  // See LogEntry in service.proto.
  std::optional<int64_t> follows = {};
  int64_t synced = 0;
};

// A file's name has the number of its first entry.
std::string LogPath(const std::string& directory, int64_t first);
// The paths, by that number.
absl::StatusOr<std::map<int64_t, std::string>> ListLog(
    const std::string& directory);

// `save` writes the entry's rows. `offset` bytes of the file come before.
absl::Status WriteEntry(const LogEntry& entry,
                        absl::FunctionRef<absl::Status(ByteSink)> save,
                        uint64_t offset, ByteSink sink);

// Hands on a file's entries, which are numbered from `next`, and advances that.
// Returns how many bytes they take. An end that a crash has torn is left out.
// Any other damage is a DataLoss.
absl::StatusOr<uint64_t> ReadEntries(
    const ByteSource& file, int64_t& next,
    absl::FunctionRef<absl::Status(const LogEntry&, const ByteSource&)> take);

}  // namespace carls
