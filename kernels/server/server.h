#pragma once

#include <algorithm>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "absl/log/log.h"
#include "absl/synchronization/notification.h"
#include "kernels/base/limits.h"
#include "kernels/platform/guarded.h"
#include "kernels/platform/thread_pool.h"
#include "kernels/remote/last_steps.h"
#include "kernels/server/data_directory.h"
#include "kernels/server/handlers.h"
#include "kernels/service/access.h"
#include "kernels/service/transport.h"

namespace carls {

struct ServerOptions {
  std::string host;
  int port = 0;
  // These three are empty for none.
  std::string data_dir;
  std::string certificate;
  std::string private_key;
  std::optional<std::string> token;
  // Allows another host than loopback without TLS and a token.
  bool insecure = false;
  double save_every_seconds = 0;
  int64_t max_memory = 0;
  // For the tables' arithmetic. At most, and if 0, one for each core.
  int threads = 0;
  double sync_every_seconds = 1;
  bool train_when_full = false;
  // If set, the tables keep their rows there, within max_memory.
  std::string rows_dir = {};
  // If set, it serves these and no others. See Catalog::Mirror.
  std::optional<std::vector<Catalog::Entry>> replicas = std::nullopt;
};

inline ListenerOptions ListenerOptionsFor(const ServerOptions& options) {
  CheckRange("port", options.port, 0, 65535);
  if (!Succeeds([&] { HostOf(JoinAddress(options.host, 1)); })) {
    Refuse("host is \"", options.host,
           "\", but must be a name or an IP address.");
  }
  ListenerOptions listener = {JoinAddress(options.host, options.port), "",
                              options.certificate, options.private_key};
  if (options.token) listener.token = CleanToken(*options.token);
  if (IsLoopback(options.host) || options.insecure ||
      (options.token && !options.certificate.empty()))
    return listener;
  Refuse("host is \"", options.host,
         "\", which other machines may reach. That needs TLS and a token "
         "(--tls-cert, --tls-key, --token-file), or --insecure.");
}

// Serves tables until it is stopped, and keeps them in a data directory.
class Server {
 public:
  // Returns once the tables are loaded and calls are answered.
  static std::unique_ptr<Server> Start(const ServerOptions& options) {
    ClaimGrpc();
    const int cores = UsableCores();
    std::unique_ptr<Server> server(new Server(
        options.threads > 0 ? std::min(options.threads, cores) : cores));
    Raise(Guarded([&] { server->Listen(options); }));
    return server;
  }

  // Whether Start would allow this host, with this protection.
  static void CheckAccess(const ServerOptions& options) {
    ListenerOptionsFor(options);
  }

  ~Server() {
    if (const absl::Status status = StatusOf([&] { Stop(); }); !status.ok())
      LOG(ERROR) << status.message();
  }

  int port() const { return port_; }
  const std::string& address() const { return address_; }

  // These two are not for use during or after Stop.
  Catalog& catalog() { return *catalog_; }
  std::optional<absl::Time> last_synced() const {
    return keeper_ ? keeper_->log().last_synced() : std::nullopt;
  }
  // What gRPC's health service says, until a data directory has other news.
  void SetHealthy(bool healthy) {
    absl::MutexLock lock(stop_mutex_);
    if (listener_) listener_->SetHealthy(healthy);
  }
  const CallTally& tally() const { return tally_; }

  // Takes the steps that wait in this process, ends the calls and saves the
  // tables. If the save fails they stay in memory, and another Stop tries
  // again.
  void Stop() {
    absl::MutexLock lock(stop_mutex_);
    if (listener_ != nullptr) {
      // By the table's id, since an address has many spellings.
      absl::flat_hash_set<int64_t> ids;
      for (const Catalog::Entry& table : catalog_->All())
        ids.insert(table->id());
      SendLastSteps([&](const RemoteStore& store) {
        return ids.contains(store.table_id());
      });
    }
    if (keeper_) keeper_->log().ReportHealthTo(nullptr);
    listener_.reset();
    const absl::Cleanup tell = [&] {
      if (!stopped_.HasBeenNotified()) stopped_.Notify();
    };
    if (keeper_) keeper_->Finish();
    keeper_.reset();
    catalog_.reset();
  }

  // Whether Stop was called within this time.
  bool AwaitStop(absl::Duration time) {
    return stopped_.WaitForNotificationWithTimeout(time);
  }

 private:
  explicit Server(int threads) : pool_(threads) {}
  void Listen(const ServerOptions& options) {
    const ListenerOptions listener = ListenerOptionsFor(options);
    const Transport* transport = LoadTransport();
    const auto disk =
        options.rows_dir.empty()
            ? nullptr
            : std::make_shared<Disk>(options.rows_dir, options.max_memory);
    if (disk) catalog_->UseDisk(disk);
    catalog_->budget()->SetLimit(INT64_MAX, "");
    if (!options.data_dir.empty()) {
      std::error_code error;
      const std::string path =
          std::filesystem::absolute(options.data_dir, error);
      Raise(absl::ErrnoToStatus(
          error.value(), "Cannot find the full path of " + options.data_dir));
      const Keeper::Periods periods = {
          absl::Seconds(options.sync_every_seconds),
          absl::Seconds(options.save_every_seconds)};
      auto keeper =
          std::make_unique<Keeper>(path, periods, *catalog_, pool_.threads());
      keeper->Start();
      keeper_ = std::move(keeper);
    }
    if (options.replicas)
      catalog_->Mirror(*options.replicas, {}, pool_.threads());
    // Only now: what was saved is served, even if it is past the limit.
    if (disk) disk->Limit();
    if (options.max_memory > 0 && !disk)
      catalog_->budget()->SetLimit(
          options.max_memory,
          absl::StrCat("--max-memory is ", options.max_memory));
    if (options.train_when_full) catalog_->budget()->TrainWhenFull();

    listener_ = transport->listen(
        listener, ServiceMethods(*catalog_, tally_, pool_.threads()));
    if (listener_ == nullptr) {
      Fail(Code::kUnavailable, "Cannot listen on ", listener.address,
           ". Is the port taken, or the host not this machine?");
    }
    port_ = listener_->port();
    address_ = JoinAddress(options.host, port_);
    if (keeper_)
      keeper_->log().ReportHealthTo(
          [this](bool healthy) { listener_->SetHealthy(healthy); });
  }

  ThreadPool pool_;
  int port_ = 0;
  std::string address_;

  CallTally tally_;

  absl::Mutex stop_mutex_;
  std::unique_ptr<Catalog> catalog_ = std::make_unique<Catalog>();
  std::unique_ptr<Keeper> keeper_;  // Null without a data directory.
  std::unique_ptr<Listener> listener_;
  absl::Notification stopped_;
};

}  // namespace carls
