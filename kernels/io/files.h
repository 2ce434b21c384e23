// Bytes in TensorFlow's file systems and in string tensors.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/format/records.h"
#include "tensorflow/core/platform/tstring.h"

namespace carls {

// The bytes that these functions have read and written so far, in all threads.
int64_t FileTraffic();

// The path of `name` in the directory of `path`, and the last part of `path`.
std::string Beside(absl::string_view path, absl::string_view name);
std::string NameOf(absl::string_view path);

// The path that a symbolic link leads to, even if no file is there yet.
std::string FollowLinks(const std::string& path);
// The same, if a file can be written there.
absl::StatusOr<std::string> FileToReplace(const std::string& path);

// Replaces the file at `path` by what `write` produces, or else leaves it as it
// was, even if the process or the machine dies. Creates missing directories.
absl::Status WriteAtomically(const std::string& path,
                             absl::FunctionRef<absl::Status(ByteSink)> write);

// Returns once the disk has a local file, or a local directory's list of names.
absl::Status SyncLocal(absl::string_view uri);

// Creates a directory and any above it, so that they outlast a crash.
absl::Status CreateDirectories(const std::string& uri);

// Whether a file of this name is one that WriteAtomically has yet to rename.
bool IsTemporaryFile(absl::string_view name);

absl::StatusOr<std::unique_ptr<ByteSource>> OpenFile(const std::string& path);

std::unique_ptr<ByteSource> Concatenate(
    std::vector<std::unique_ptr<ByteSource>> parts, std::string name);

// The concatenation of `parts`, which must outlive it.
std::unique_ptr<ByteSource> OpenParts(
    absl::Span<const tensorflow::tstring> parts, std::string name);

}  // namespace carls
