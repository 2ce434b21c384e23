// A real server and its clients, on a clock, a disk and a network of the
// test's.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/log/globals.h"
#include "absl/strings/str_cat.h"
#include "generated/protos.h"
#include "gtest/gtest.h"
#include "kernels/config/config.h"
#include "kernels/remote/remote_store.h"
#include "kernels/server/server.h"
#include "kernels/store/local_store.h"
#include "tests/cpp/fake_clock.h"
#include "tests/cpp/memory_file_system.h"
#include "tests/cpp/memory_network.h"
#include "tests/cpp/outcomes.h"

namespace carls::test {

inline constexpr char kServerAddress[] = "127.0.0.1:1";
using KeyNames = std::vector<std::string>;

// Rows start at 0, and a step subtracts its gradient.
inline pb::DynamicEmbeddingConfig CounterConfig(int64_t dim = 1) {
  pb::DynamicEmbeddingConfig config = {dim};
  config.knowledge_bank_config.initializer.zero_initializer.emplace();
  config.gradient_descent_config.learning_rate = 1;
  config.gradient_descent_config.sgd.emplace();
  return config;
}

inline TableOptions OptionsOf(const std::string& name,
                              const pb::DynamicEmbeddingConfig& config) {
  TableOptions options = ParseTableOptions(std::string(Serialize(config)));
  options.name = name;
  return options;
}

inline KeyNames NumberedKeys(int end, int begin = 0) {
  KeyNames keys;
  while (begin < end) keys.push_back(absl::StrCat("k", begin++));
  return keys;
}

// A store with plain methods. Those that return no status must succeed.
template <class Kind>
class Counter {
 public:
  template <class... Arguments>
  explicit Counter(const TableOptions& options, Arguments... arguments)
      : store_(options, arguments...), dim_(options.dim) {}

  Kind& store() { return store_; }

  absl::Status Add(const KeyNames& keys) {
    return STATUS_OF(store_.Run(calls::Add{Views(keys)}, {}));
  }
  absl::Status Remove(const KeyNames& keys) {
    return STATUS_OF(store_.Run(calls::Remove{Views(keys)}, {}));
  }
  absl::Status Assign(const KeyNames& keys, float value) {
    const std::vector<float> values(keys.size() * dim_, value);
    return STATUS_OF(store_.Run(calls::Assign{{Views(keys), values}}, {}));
  }
  absl::Status Restore(const std::string& saved) {
    return STATUS_OF(store_.Run(
        calls::Restore{*OpenCord(absl::Cord(saved), "it"), true}, {}));
  }

  // A gradient whose step adds 1 to all columns of these keys.
  Gradient One(const KeyNames& keys) {
    Gradient gradient;
    gradient.origin.last_removal = store_.LastRemoval();
    gradient.vectors = Buffer<float>::CopyOf(std::vector<float>(dim_, -1));
    gradient.keys = OwnedKeys(Views(keys));
    gradient.key_terms.assign(keys.size(), {0, 1});
    gradient.Measure({});
    return gradient;
  }
  absl::Status Apply(Gradient gradient) {
    return STATUS_OF(store_.Run(calls::Apply{{&gradient, 1}}, {}));
  }
  absl::Status AddOne(const KeyNames& keys = {"a"}) { return Apply(One(keys)); }

  // The first column, once all steps have been answered.
  float Value(Key key = "a") {
    store_.Settle({});
    std::vector<float> row(dim_);
    store_.Run(calls::Lookup{{&key, 1}, Unknown::kMean, absl::MakeSpan(row)},
               {});
    return row[0];
  }
  absl::Status TryRead() { return STATUS_OF(Value()); }

  Stats Describe() {
    calls::Describe call;
    store_.Run(call, {});
    return call.stats;
  }
  std::string Saved() {
    std::string saved;
    const auto append = [&](absl::string_view bytes) { saved += bytes; };
    store_.Run(calls::Save{{}, append}, {});
    return saved;
  }

 private:
  static std::vector<Key> Views(const KeyNames& keys) {
    return {keys.begin(), keys.end()};
  }

  Kind store_;
  const size_t dim_;
};

using LocalCounter = Counter<LocalStore>;

// Opens its table, and creates it if need be.
class RemoteCounter : public Counter<RemoteStore> {
 public:
  explicit RemoteCounter(
      const std::string& name = "t",
      const pb::DynamicEmbeddingConfig& config = CounterConfig())
      : Counter(OptionsOf(name, config), kServerAddress, -1) {
    store().Open({}, {});
  }
};

inline absl::Status TryOpen(const std::string& name = "t") {
  return STATUS_OF(
      RemoteStore(OptionsOf(name, CounterConfig()), kServerAddress, -1)
          .Open({}, {}));
}

// What a start loads from the disk. It is quicker than a server, as it has no
// threads.
struct Loaded {
  // 0 without such a table.
  float Value(const std::string& name, Key key) {
    float value = 0;
    if (const auto table = Attempt([&] { return catalog.Find(name, 0); }))
      (*table)->store().Run(
          calls::Lookup{{&key, 1}, Unknown::kMean, {&value, 1}}, {});
    return value;
  }

  const Threads threads;
  Catalog catalog;
  WriteLog log{"/data", false};
  DataDirectory directory{"/data", catalog, log, threads};
  const absl::Status status = STATUS_OF(directory.Open());
};

class ServerFixture : public testing::Test {
 protected:
  ServerFixture() {
    absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
    options_.host = "127.0.0.1";
    options_.data_dir = "/data";
    options_.save_every_seconds = 60;
    options_.threads = 1;
  }
  ~ServerFixture() override { Kill(); }

  void Start() {
    server_ = Server::Start(options_);
    if (!options_.data_dir.empty())
      clock_.AwaitSleepers(options_.sync_every_seconds > 0 ? 2 : 1);
  }
  absl::Status TryStart() { return STATUS_OF(Start()); }
  void Stop() {
    server_->Stop();
    server_.reset();
  }
  // As `kill -9`: the disk stays as it is.
  void Kill() {
    disk_.Discard([&] { server_.reset(); });
  }
  absl::Status TryStartFrom(const DiskImage& image) {
    Kill();
    disk_.Load(image);
    return TryStart();
  }
  void StartFrom(const DiskImage& image) { Must(TryStartFrom(image)); }

  // The paths of the files with this ending.
  std::vector<std::string> FilesEndingIn(absl::string_view ending) {
    std::vector<std::string> paths;
    for (const auto& [path, bytes] : disk_.Image()) {
      if (absl::EndsWith(path, ending)) paths.push_back(path);
    }
    return paths;
  }

  static std::unique_ptr<Connection> Connect() {
    return Connection::Create(kServerAddress, {});
  }
  static absl::Status Drop(const std::string& name) {
    return STATUS_OF(Connect()->Drop(name, {}, nullptr));
  }
  bool Has(const std::string& name) {
    return STATUS_OF(server_->catalog().Find(name, 0)).ok();
  }

  FakeClock clock_;
  MemoryFileSystem disk_;
  MemoryNetwork network_;
  ServerOptions options_;
  std::unique_ptr<Server> server_;
};

}  // namespace carls::test
