#include "kernels/io/version_files.h"

#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/status.h"
#include "kernels/client/joint_save.h"
#include "kernels/format/saved_tables.h"
#include "kernels/io/files.h"
#include "kernels/io/guarded.h"
#include "kernels/store/local_store.h"

namespace carls {
namespace {

absl::Status ReadChain(const Chain& chain, RestoreOne restore) {
  if (chain.paths.empty())
    return absl::DataLossError("A shard of this version has no file.");
  absl::Mutex mutex;
  std::shared_ptr<ByteSource> last_read;
  std::vector<std::unique_ptr<ByteSource>> parts;
  std::vector<calls::Restore::Link> links;
  for (const std::string& path : chain.paths) {
    CARLS_ASSIGN_OR_RETURN(const auto file, OpenFile(path));
    const uint64_t size = file->size();
    const auto read = [&, path, size](uint64_t offset, absl::Span<char> out) {
      absl::ReleasableMutexLock lock(mutex);
      if (last_read == nullptr || last_read->name() != path) {
        CARLS_ASSIGN_OR_RETURN(last_read, OpenFile(path));
      }
      const std::shared_ptr<ByteSource> own = last_read;
      lock.Release();
      return own->size() == size ? own->Read(offset, out)
                                 : own->Damaged("it changed while it was read");
    };
    parts.push_back(MakeSource(path, size, file->IsSequential(), read));
    links.push_back({path, size});
  }
  const auto source = Concatenate(std::move(parts), chain.paths.back());
  return restore({*source, chain.optimizer_state, links});
}

// A table that came twice would wait for itself.
template <class Part>
absl::StatusOr<std::vector<Client*>> TablesOf(const std::vector<Part>& parts) {
  std::vector<Client*> tables;
  absl::flat_hash_set<Client*> seen;
  for (const Part& part : parts) {
    if (!seen.insert(tables.emplace_back(part.table)).second)
      return absl::InvalidArgumentError(
          "The tables of a version must be distinct.");
  }
  return tables;
}

}  // namespace

absl::Status SavePieces(const std::vector<Piece>& pieces,
                        const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const auto tables, TablesOf(pieces));
  const auto write = [&](size_t i, SaveOne save) {
    const auto fill = [&](ByteSink sink) {
      return save(pieces[i].succession, sink);
    };
    return Guarded([&] { return WriteAtomically(pieces[i].path, fill); });
  };
  return SaveJointly(tables, write, threads);
}

absl::Status RestoreChains(const std::vector<Chain>& chains,
                           const Threads& threads) {
  CARLS_ASSIGN_OR_RETURN(const auto tables, TablesOf(chains));
  if (tables.size() == 1)
    return ReadChain(chains[0], [&](calls::Restore call) {
      return tables[0]->Restore(call, threads);
    });
  const auto read = [&](size_t i, RestoreOne restore) {
    return Guarded([&] { return ReadChain(chains[i], restore); });
  };
  return RestoreJointly(tables, read, threads);
}

absl::Status MergeFiles(const TableOptions& options, const ShardFiles& paths,
                        const std::string& path, calls::Succession succession,
                        const Threads& threads) {
  Client shard(options, std::make_unique<LocalStore>(options), false);
  CARLS_RETURN_IF_ERROR(
      RestoreChains({{&shard, paths, succession.optimizer_state}}, threads));
  return SavePieces({{&shard, path, succession}}, threads);
}

absl::StatusOr<absl::Cord> JoinShards(const TableOptions& options,
                                      const std::vector<ShardFiles>& shards,
                                      bool optimizer_state,
                                      const Threads& threads) {
  absl::Cord joined;
  const auto append = [&](absl::string_view bytes) {
    CARLS_RETURN_IF_ERROR(CheckMemory(bytes.size(), "Joining the shards"));
    joined.Append(bytes);
    return absl::OkStatus();
  };
  ShardIndex index;
  for (const ShardFiles& paths : shards) {
    // Without auto_apply, the gradients that waited go on waiting.
    Client shard(options, std::make_unique<LocalStore>(options), false);
    const size_t start = joined.size();
    CARLS_RETURN_IF_ERROR(
        RestoreChains({{&shard, paths, optimizer_state}}, threads));
    CARLS_RETURN_IF_ERROR(shard.Save(append, threads));
    index.entries.push_back({joined.size() - start, ""});
  }
  const absl::Cord saves = std::exchange(joined, {});
  CARLS_RETURN_IF_ERROR(WriteIndex(index, append));
  joined.Append(saves);
  return joined;
}

}  // namespace carls
