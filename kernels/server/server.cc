#include "kernels/server/server.h"

#include <algorithm>
#include <filesystem>

#include "absl/container/flat_hash_set.h"
#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/io/guarded.h"
#include "kernels/remote/last_steps.h"
#include "kernels/server/handlers.h"
#include "kernels/service/access.h"
#include "kernels/service/forks.h"

namespace carls {
namespace {

absl::StatusOr<ListenerOptions> ListenerOptionsFor(
    const ServerOptions& options) {
  CARLS_RETURN_IF_ERROR(CheckRange("port", options.port, 0, 65535));
  if (!HostOf(JoinAddress(options.host, 1)).ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("host is \"", options.host,
                     "\", but must be a name or an IP address."));
  }
  ListenerOptions listener = {JoinAddress(options.host, options.port), "",
                              options.certificate, options.private_key};
  if (options.token) {
    CARLS_ASSIGN_OR_RETURN(listener.token, CleanToken(*options.token));
  }
  if (IsLoopback(options.host) || options.insecure ||
      (options.token && !options.certificate.empty()))
    return listener;
  return absl::InvalidArgumentError(
      absl::StrCat("host is \"", options.host,
                   "\", which other machines may reach. That needs TLS and a "
                   "token (--tls-cert, "
                   "--tls-key, --token-file), or --insecure."));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(
    const ServerOptions& options) {
  CARLS_RETURN_IF_ERROR(ClaimGrpc());
  const int cores = UsableCores();
  std::unique_ptr<Server> server(new Server(
      options.threads > 0 ? std::min(options.threads, cores) : cores));
  CARLS_RETURN_IF_ERROR(Guarded([&] { return server->Listen(options); }));
  return server;
}

absl::Status Server::CheckAccess(const ServerOptions& options) {
  return ListenerOptionsFor(options).status();
}

absl::Status Server::Listen(const ServerOptions& options) {
  CARLS_ASSIGN_OR_RETURN(const ListenerOptions listener,
                         ListenerOptionsFor(options));
  CARLS_ASSIGN_OR_RETURN(const Transport* transport, LoadTransport());
  if (!options.data_dir.empty()) {
    std::error_code error;
    const std::string path = std::filesystem::absolute(options.data_dir, error);
    CARLS_RETURN_IF_ERROR(absl::ErrnoToStatus(
        error.value(), "Cannot find the full path of " + options.data_dir));
    const Keeper::Periods periods = {absl::Seconds(options.sync_every_seconds),
                                     absl::Seconds(options.save_every_seconds)};
    auto keeper =
        std::make_unique<Keeper>(path, periods, *catalog_, pool_.threads());
    CARLS_RETURN_IF_ERROR(keeper->Start());
    keeper_ = std::move(keeper);
  }
  if (options.replicas)
    CARLS_RETURN_IF_ERROR(
        catalog_->Mirror(*options.replicas, {}, pool_.threads()));
  // Only now: what was saved is served, even if it is past the limit.
  if (options.max_memory > 0)
    catalog_->budget()->SetLimit(options.max_memory, options.train_when_full);

  listener_ = transport->listen(
      listener, ServiceMethods(*catalog_, tally_, pool_.threads()));
  if (listener_ == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("Cannot listen on ", listener.address,
                     ". Is the port taken, or the host not this machine?"));
  }
  port_ = listener_->port();
  address_ = JoinAddress(options.host, port_);
  if (keeper_)
    keeper_->log().ReportHealthTo(
        [this](bool healthy) { listener_->SetHealthy(healthy); });
  return absl::OkStatus();
}

absl::Status Server::Stop() {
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
  const absl::Status status = keeper_ ? keeper_->Finish() : absl::OkStatus();
  if (status.ok()) {
    keeper_.reset();
    catalog_.reset();
  }
  if (!stopped_.HasBeenNotified()) stopped_.Notify();
  return status;
}

Server::~Server() {
  if (const absl::Status status = Stop(); !status.ok())
    LOG(ERROR) << status.message();
}

}  // namespace carls
