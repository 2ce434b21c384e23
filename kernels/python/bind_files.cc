// Files, for Python that cannot count on TensorFlow's.

#include "kernels/config/config.h"
#include "kernels/format/table_reader.h"
#include "kernels/io/files.h"
#include "kernels/python/bridge.h"

namespace carls {
namespace {

py::bytes ReadWholeFile(const std::string& path) {
  return ResultOf(Work::kBrief, [&](const Threads&) {
    const auto file = OpenFile(path);
    CheckMemory(2.0 * file->size(), path);
    return file->ReadUpTo(0, file->size());
  });
}

void WriteWholeFile(const std::string& path, const std::string& bytes) {
  RunOrRaise(Work::kBrief, [&](const Threads&) {
    WriteAtomically(path, [&](ByteSink sink) { sink(bytes); });
  });
}

std::vector<py::bytes> ListDirectory(const std::string& path) {
  const std::vector<std::string> names =
      WithoutGil([&] { return FileSystemOf(path).List(path); });
  return {names.begin(), names.end()};
}

FileInfo InfoOf(const std::string& path) {
  return WithoutGil([&] { return FileSystemOf(path).Stat(path); });
}

bool Exists(const std::string& path) {
  return Attempt([&] { return InfoOf(path); }, Code::kNotFound).has_value();
}

// Verifies all checksums.
py::tuple InspectSave(const std::string& path) {
  const auto [header, size] = ResultOf(Work::kLong, [&](auto& threads) {
    const auto source = OpenSave(path);
    const FileHeader found = InspectTable(*source, true, threads);
    SavedOptions(*source, found);
    return std::pair(found, source->size());
  });
  return py::make_tuple(py::bytes(header.name), py::bytes(header.config),
                        header.rows, size, header.progress.step,
                        static_cast<int64_t>(header.progress.seed));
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
  module.def("file_size",
             [](const std::string& path) { return InfoOf(path).size; });
  module.def("is_directory", [](const std::string& path) {
    return WithoutGil([&] { return TryStat(path); })
        .value_or(FileInfo{})
        .is_directory;
  });
  module.def("make_directories", [](const std::string& path) {
    WithoutGil([&] { CreateDirectories(path); });
  });
  module.def("remove_file", [](const std::string& path) {
    WithoutGil([&] { FileSystemOf(path).Remove(path); });
  });
  module.def("inspect", InspectSave);
  module.def("file_traffic", [] { return file_traffic.load(); });
  py::class_<HeldLock>(module, "DirectoryLock")
      .def(py::init([](const std::string& path) {
        return HeldLock{WithoutGil([&] { return LockDirectory(path); })};
      }))
      .def("__bool__",
           [](const HeldLock& held) { return held.lock != nullptr; })
      .def("close", [](HeldLock& held) { held.lock.reset(); });
}

}  // namespace carls
