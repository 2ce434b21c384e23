#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace carls {

// Keeps all other owners out of a local directory, in any process. It ends with
// this object or its process, whatever children that has forked.
class DirectoryLock {
 public:
  // Creates the directory if need be. Null if another owner has it.
  static absl::StatusOr<std::unique_ptr<DirectoryLock>> Take(
      const std::string& directory);
  DirectoryLock(const DirectoryLock&) = delete;
  DirectoryLock& operator=(const DirectoryLock&) = delete;
  ~DirectoryLock();

 private:
  DirectoryLock() = default;

  int file_ = -1;
};

}  // namespace carls
