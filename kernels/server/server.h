#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/synchronization/notification.h"
#include "kernels/platform/thread_pool.h"
#include "kernels/server/call_tally.h"
#include "kernels/server/keeper.h"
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

// Serves tables until it is stopped, and keeps them in a data directory.
class Server {
 public:
  // Returns once the tables are loaded and calls are answered.
  static std::unique_ptr<Server> Start(const ServerOptions& options);
  // Whether Start would allow this host, with this protection.
  static void CheckAccess(const ServerOptions& options);
  ~Server();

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
  void Stop();
  // Whether Stop was called within this time.
  bool AwaitStop(absl::Duration time) {
    return stopped_.WaitForNotificationWithTimeout(time);
  }

 private:
  explicit Server(int threads) : pool_(threads) {}
  void Listen(const ServerOptions& options);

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
