// Writes and reads the files of an archive's versions.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/cord.h"
#include "kernels/client/client.h"

namespace carls {

struct Piece {
  Client* table;
  std::string path;
  calls::Succession succession;
};

// Of distinct tables, at one instant as SaveJointly describes it.
void SavePieces(const std::vector<Piece>& pieces, const Threads& threads);

// The links of calls::Restore. Only the one that is being read is open, so
// there may be any number.
using ShardFiles = std::vector<std::string>;

struct Chain {
  Client* table;
  ShardFiles paths;
  bool optimizer_state;
};

// Of one table, or of distinct local ones, which change at one instant or not
// at all.
void RestoreChains(const std::vector<Chain>& chains, const Threads& threads);

// Writes the state that a shard's files lead to as one whole file. Rows that
// memory does not hold wait in its directory.
void MergeFiles(TableOptions options, const ShardFiles& paths,
                const std::string& path, calls::Succession succession,
                const Threads& threads);

// Returns one whole save, which a table in any number of shards can restore.
absl::Cord JoinShards(const TableOptions& options,
                      const std::vector<ShardFiles>& shards,
                      bool optimizer_state, const Threads& threads);

}  // namespace carls
