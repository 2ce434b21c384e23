#include "kernels/platform/file_system.h"

#include <algorithm>

#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"

namespace carls {
namespace {

// Empty if it has none. The rule is TensorFlow's.
absl::string_view SchemeOf(absl::string_view path) {
  const absl::string_view start = path.substr(0, path.find("://"));
  const auto fits = [](char c) { return absl::ascii_isalnum(c) || c == '.'; };
  return start != path && absl::ascii_isalpha(path[0]) &&
                 std::all_of(start.begin(), start.end(), fits)
             ? start
             : "";
}

}  // namespace

void ReadableFile::Read(uint64_t offset, absl::Span<char> out) const {
  file_traffic += out.size();
  while (!out.empty()) {
    const size_t count = ReadSome(offset, out);
    if (count == 0) Reject("it was cut short while it was read");
    offset += count;
    out.remove_prefix(count);
  }
}

void WritableFile::Append(absl::string_view bytes) {
  constexpr size_t kWorthWriting = 64 << 10;
  file_traffic += bytes.size();
  if (bytes.size() >= kWorthWriting) {
    Flush();
    return Write(bytes);
  }
  waiting_.append(bytes);
  if (waiting_.size() >= 2 * kWorthWriting) Flush();
}

void WritableFile::Flush() {
  // Also after a failure, which may have written some of them.
  const absl::Cleanup forget = [&] { waiting_.clear(); };
  if (!waiting_.empty()) Write(waiting_);
}

void FileSystem::FailUnsupported(absl::string_view path) {
  Fail(Code::kUnimplemented, "Cannot use ", path,
       ": no file system here can do that for the scheme '", SchemeOf(path),
       "'. carls-lite takes local paths and file://, and carls-ops also those "
       "of TensorFlow.");
}

std::optional<std::string> LocalPath(absl::string_view path) {
  const absl::string_view scheme = SchemeOf(path);
  if (scheme.empty()) return std::string(path);
  if (scheme != "file") return std::nullopt;
  // What follows the two slashes is a host, and is passed over.
  const size_t start = path.find('/', absl::string_view("file://").size());
  return std::string(path.substr(std::min(start, path.size())));
}

FileSystem& FileSystemOf(absl::string_view path) {
  static absl::NoDestructor<FileSystem> none;
  const bool is_local = LocalPath(path).has_value();
  if (FileSystem* set = is_local ? substitute_file_system : remote_file_system)
    return *set;
  return is_local ? PosixFileSystem() : *none;
}

}  // namespace carls
