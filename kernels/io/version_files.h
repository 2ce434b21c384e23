// Writes and reads the files of an archive's versions.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/machine.h"
#include "kernels/client/client.h"
#include "kernels/client/joint_save.h"
#include "kernels/format/saved_tables.h"
#include "kernels/io/files.h"
#include "kernels/store/local_store.h"

namespace carls {

// A table that came twice would wait for itself.
template <class Part>
std::vector<Client*> TablesOf(const std::vector<Part>& parts) {
  std::vector<Client*> tables;
  absl::flat_hash_set<Client*> seen;
  for (const Part& part : parts) {
    if (!seen.insert(tables.emplace_back(part.table)).second)
      Refuse("The tables of a version must be distinct.");
  }
  return tables;
}

struct Piece {
  Client* table;
  std::string path;
  calls::Succession succession;
};

// Of distinct tables, at one instant as SaveJointly describes it.
inline void SavePieces(const std::vector<Piece>& pieces,
                       const Threads& threads) {
  const auto write = [&](size_t i, SaveOne save) {
    WriteAtomically(pieces[i].path,
                    [&](ByteSink sink) { save(pieces[i].succession, sink); });
  };
  SaveJointly(TablesOf(pieces), write, threads);
}

// The links of calls::Restore. Only the one that is being read is open, so
// there may be any number.
using ShardFiles = std::vector<std::string>;

struct Chain {
  Client* table;
  ShardFiles paths;
  bool optimizer_state;
};

inline void ReadChain(const Chain& chain, RestoreOne restore) {
  if (chain.paths.empty())
    Fail(Code::kDataLoss, "A shard of this version has no file.");
  absl::Mutex mutex;
  std::shared_ptr<ByteSource> last_read;
  std::vector<std::unique_ptr<ByteSource>> parts;
  std::vector<calls::Restore::Link> links;
  for (const std::string& path : chain.paths) {
    const auto file = OpenFile(path);
    const uint64_t size = file->size();
    const auto read = [&, path, size](uint64_t offset, absl::Span<char> out) {
      absl::ReleasableMutexLock lock(mutex);
      if (last_read == nullptr || last_read->name() != path)
        last_read = OpenFile(path);
      const std::shared_ptr<ByteSource> own = last_read;
      lock.Release();
      if (own->size() != size) own->Reject("it changed while it was read");
      own->Read(offset, out);
    };
    parts.push_back(MakeSource(path, size, file->IsSequential(), read));
    links.push_back({path, size});
  }
  const auto source = Concatenate(std::move(parts), chain.paths.back());
  restore({*source, chain.optimizer_state, links});
}

// Of one table, or of distinct local ones, which change at one instant or not
// at all.
inline void RestoreChains(const std::vector<Chain>& chains,
                          const Threads& threads) {
  const auto tables = TablesOf(chains);
  if (tables.size() == 1)
    return ReadChain(chains[0], [&](calls::Restore call) {
      tables[0]->Restore(call, threads);
    });
  const auto read = [&](size_t i, RestoreOne restore) {
    ReadChain(chains[i], restore);
  };
  RestoreJointly(tables, read, threads);
}

// Writes the state that a shard's files lead to as one whole file. Rows that
// memory does not hold wait in its directory.
inline void MergeFiles(TableOptions options, const ShardFiles& paths,
                       const std::string& path, calls::Succession succession,
                       const Threads& threads) {
  const double room = AvailableBytes();
  if (!paths.empty() && OpenFile(paths[0])->size() > room / 2)
    options.disk = std::make_shared<Disk>(Beside(path, "."), room / 2);
  Client shard(options, std::make_unique<LocalStore>(options), false);
  RestoreChains({{&shard, paths, succession.optimizer_state}}, threads);
  SavePieces({{&shard, path, succession}}, threads);
}

// Returns one whole save, which a table in any number of shards can restore.
inline absl::Cord JoinShards(const TableOptions& options,
                             const std::vector<ShardFiles>& shards,
                             bool optimizer_state, const Threads& threads) {
  absl::Cord joined;
  const auto append = [&](absl::string_view bytes) {
    CheckMemory(bytes.size(), "Joining the shards");
    joined.Append(bytes);
  };
  ShardIndex index;
  for (const ShardFiles& paths : shards) {
    // Without auto_apply, the gradients that waited go on waiting.
    Client shard(options, std::make_unique<LocalStore>(options), false);
    const size_t start = joined.size();
    RestoreChains({{&shard, paths, optimizer_state}}, threads);
    shard.Save(append, threads);
    index.entries.push_back({joined.size() - start, ""});
  }
  const absl::Cord saves = std::exchange(joined, {});
  WriteIndex(index, append);
  joined.Append(saves);
  return joined;
}

}  // namespace carls
