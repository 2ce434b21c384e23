// Files, for Python that cannot count on TensorFlow's.

#include "kernels/base/status.h"
#include "kernels/config/saved_options.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/files.h"
#include "kernels/io/sharded_files.h"
#include "kernels/python/bridge.h"
#include "kernels/python/runtime.h"

namespace carls {
namespace {

py::bytes ReadWholeFile(const std::string& path) {
  std::string bytes;
  RunOrRaise(Work::kBrief, [&](const Threads&) {
    CARLS_ASSIGN_OR_RETURN(const auto file, OpenFile(path));
    CARLS_RETURN_IF_ERROR(CheckMemory(2.0 * file->size(), path));
    bytes.resize(file->size());
    return file->Read(0, absl::MakeSpan(bytes));
  });
  return bytes;
}

void WriteWholeFile(const std::string& path, const std::string& bytes) {
  RunOrRaise(Work::kBrief, [&](const Threads&) {
    return WriteAtomically(path, [&](ByteSink sink) { return sink(bytes); });
  });
}

std::vector<py::bytes> ListDirectory(const std::string& path) {
  const std::vector<std::string> names =
      ValueOf(WithoutGil([&] { return FileSystemOf(path).List(path); }));
  return {names.begin(), names.end()};
}

absl::StatusOr<FileInfo> InfoOf(const std::string& path) {
  return WithoutGil([&] { return FileSystemOf(path).Stat(path); });
}

bool Exists(const std::string& path) {
  const absl::Status status = InfoOf(path).status();
  if (!absl::IsNotFound(status)) Raise(status);
  return status.ok();
}

// Verifies all checksums.
py::tuple InspectSave(const std::string& path) {
  FileHeader header;
  uint64_t size = 0;
  RunOrRaise(Work::kLong, [&](const Threads& threads) {
    CARLS_ASSIGN_OR_RETURN(const auto source, OpenSave(path));
    CARLS_ASSIGN_OR_RETURN(header, InspectTable(*source, true, threads));
    size = source->size();
    return SavedOptions(*source, header).status();
  });
  return py::make_tuple(py::bytes(header.name), py::bytes(header.config),
                        header.rows, size, header.progress.step,
                        static_cast<int64_t>(header.progress.seed));
}

void CheckVersionFile(const std::string& path, int64_t mark, bool verify) {
  RunOrRaise(Work::kLong, [&](const Threads& threads) {
    CARLS_ASSIGN_OR_RETURN(const auto file, OpenFile(path));
    return CheckMark(*file, mark, verify, threads);
  });
}

// Whether a file of changes leaves a table as the file before it did.
bool ChangesNothing(const std::string& path, const std::string& path_before) {
  std::string states[2];
  bool has_rows = false;
  RunOrRaise(Work::kBrief, [&](const Threads&) {
    for (const bool is_new : {false, true}) {
      CARLS_ASSIGN_OR_RETURN(const auto file,
                             OpenFile(is_new ? path : path_before));
      CARLS_ASSIGN_OR_RETURN(FileHeader header, ReadHeader(*file));
      has_rows = !header.base || header.rows > 0 || header.sketch_bytes > 0;
      if (header.base) header.rows = header.base->rows_after;
      header.base.reset();
      header.mark = header.order_bytes = header.sketch_bytes =
          header.tag_bytes = 0;
      const auto append = [&](absl::string_view bytes) {
        states[is_new].append(bytes);
        return absl::OkStatus();
      };
      RecordWriter writer(append, {});
      CARLS_RETURN_IF_ERROR(WriteHeader(header, writer));
    }
    return absl::OkStatus();
  });
  return !has_rows && states[0] == states[1];
}

// Python can let go of it before the last reference is gone.
struct HeldLock {
  std::unique_ptr<FileLock> lock;
};

}  // namespace

void BindFiles(py::module_& module) {
  module.def("read_file", ReadWholeFile);
  module.def("list_directory", ListDirectory);
  module.def("write_file", WriteWholeFile);
  module.def("exists", Exists);
  module.def("file_size", [](const std::string& path) {
    return ValueOf(InfoOf(path)).size;
  });
  module.def("is_directory", [](const std::string& path) {
    return InfoOf(path).value_or(FileInfo{}).is_directory;
  });
  module.def("make_directories", [](const std::string& path) {
    Raise(WithoutGil([&] { return CreateDirectories(path); }));
  });
  module.def("remove_file", [](const std::string& path) {
    Raise(WithoutGil([&] { return FileSystemOf(path).Remove(path); }));
  });
  module.def("inspect", InspectSave);
  module.def("check_file", CheckVersionFile);
  module.def("changes_nothing", ChangesNothing);
  module.def("file_traffic", [] { return file_traffic.load(); });
  py::class_<HeldLock>(module, "DirectoryLock")
      .def(py::init([](const std::string& path) {
        return HeldLock{
            ValueOf(WithoutGil([&] { return LockDirectory(path); }))};
      }))
      .def("__bool__",
           [](const HeldLock& held) { return held.lock != nullptr; })
      .def("close", [](HeldLock& held) { held.lock.reset(); });
}

}  // namespace carls
