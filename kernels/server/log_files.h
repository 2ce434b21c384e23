// The files of a server's log. docs/file-format.md defines their bytes.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/functional/function_ref.h"
#include "kernels/format/records.h"
#include "kernels/server/ledger.h"

namespace carls {

// A file's name has the number of its first entry.
std::string LogPath(const std::string& directory, int64_t first);
// The paths, by that number.
std::map<int64_t, std::string> ListLog(const std::string& directory);

// `save` writes the entry's rows. `offset` bytes of the file come before.
void WriteEntry(const pb::LogEntry& entry,
                absl::FunctionRef<void(ByteSink)> save, uint64_t offset,
                ByteSink sink);

using TakeEntry =
    absl::FunctionRef<void(const pb::LogEntry& entry, const Ledger& its_ledger,
                           const ByteSource& rows)>;
// Hands on a file's entries, which are numbered from `next`, and advances that.
// Returns how many bytes they take. An end that a crash has torn is left out.
// Any other damage is a DataLoss.
uint64_t ReadEntries(const ByteSource& file, int64_t& next, TakeEntry take);

}  // namespace carls
