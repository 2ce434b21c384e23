#include "kernels/server/server.h"

#include <algorithm>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "absl/log/log.h"
#include "kernels/base/limits.h"
#include "kernels/platform/guarded.h"
#include "kernels/remote/last_steps.h"
#include "kernels/server/handlers.h"
#include "kernels/service/access.h"
#include "kernels/service/forks.h"

namespace carls {
namespace {

ListenerOptions ListenerOptionsFor(const ServerOptions& options) {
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

}  // namespace

std::unique_ptr<Server> Server::Start(const ServerOptions& options) {
  ClaimGrpc();
  const int cores = UsableCores();
  std::unique_ptr<Server> server(new Server(
      options.threads > 0 ? std::min(options.threads, cores) : cores));
  Raise(Guarded([&] { server->Listen(options); }));
  return server;
}

void Server::CheckAccess(const ServerOptions& options) {
  ListenerOptionsFor(options);
}

void Server::Listen(const ServerOptions& options) {
  const ListenerOptions listener = ListenerOptionsFor(options);
  const Transport* transport = LoadTransport();
  if (!options.rows_dir.empty())
    catalog_->UseDisk(
        std::make_shared<Disk>(options.rows_dir, options.max_memory));
  if (!options.data_dir.empty()) {
    std::error_code error;
    const std::string path = std::filesystem::absolute(options.data_dir, error);
    Raise(absl::ErrnoToStatus(
        error.value(), "Cannot find the full path of " + options.data_dir));
    const Keeper::Periods periods = {absl::Seconds(options.sync_every_seconds),
                                     absl::Seconds(options.save_every_seconds)};
    auto keeper =
        std::make_unique<Keeper>(path, periods, *catalog_, pool_.threads());
    keeper->Start();
    keeper_ = std::move(keeper);
  }
  if (options.replicas)
    catalog_->Mirror(*options.replicas, {}, pool_.threads());
  // Only now: what was saved is served, even if it is past the limit.
  if (options.max_memory > 0 && options.rows_dir.empty())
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

void Server::Stop() {
  absl::MutexLock lock(stop_mutex_);
  if (listener_ != nullptr) {
    // By the table's id, since an address has many spellings.
    absl::flat_hash_set<int64_t> ids;
    for (const Catalog::Entry& table : catalog_->All()) ids.insert(table->id());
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

Server::~Server() {
  if (const absl::Status status = StatusOf([&] { Stop(); }); !status.ok())
    LOG(ERROR) << status.message();
}

}  // namespace carls
