#include "kernels/remote/remote_store.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/config/config.h"

namespace carls {

RemoteStore::RemoteStore(TableOptions options, std::string address,
                         int64_t timeout_ms)
    : options_(std::move(options)),
      address_(std::move(address)),
      client_id_(NewId()),
      timeout_ms_(timeout_ms) {}

TimeLimits RemoteStore::limits() const {
  TimeLimits limits;
  if (const int64_t timeout = timeout_ms_; timeout >= 0)
    limits.timeout = absl::Milliseconds(timeout);
  if (!brief_) return limits;
  return {std::min(limits.timeout, absl::Seconds(3)), absl::ZeroDuration()};
}

void RemoteStore::Note(const absl::Status& status) const {
  if (!brief_) away_ = IsUnanswered(status);
}

pb::TableInfo RemoteStore::Open(const Credentials& credentials,
                                const Threads& threads, bool create) {
  absl::MutexLock lock(join_mutex_);
  if (connection_ != nullptr)
    Fail(Code::kFailedPrecondition, "The table is open already.");
  return Join(create, credentials, threads);
}

pb::TableInfo RemoteStore::Join(bool create, const Credentials& credentials,
                                const Threads& threads) {
  auto connection = Connection::Create(address_, credentials);
  Cancellation* const cancellation = threads.cancellation();
  connection->Greet(limits(), cancellation);
  const pb::TableInfo info =
      create ? connection->AskOnce<calls::Open>({NewHeader(), options_.config},
                                                limits(), cancellation)
             : connection->AskOnce<calls::Describe>({NewHeader()}, limits(),
                                                    cancellation);
  // Whoever opens a table compares the whole config, but a saved graph cannot.
  const TableOptions found = ParseTableOptions(info.config);
  if (!create && (found.dim != options_.dim || found.bias != options_.bias ||
                  found.key_type != options_.key_type ||
                  found.padding_key != options_.padding_key)) {
    connection->RaiseWithAddress(absl::FailedPreconditionError(absl::StrCat(
        "Table \"", options_.name, "\" has dim ", found.dim,
        ", but this graph needs dim ", options_.dim,
        " and the bias, key type and padding key that it was saved with.")));
  }
  connection_ = std::move(connection);
  table_id_ = info.id;
  return info;
}

template <class Call>
void RemoteStore::Do(Call& call, const Threads& threads) {
  auto request = RequestOf(call);
  const auto take = [&](auto& reply) { TakeReply(call, reply); };
  const auto ask = [&] { Ask<Call>(Sending(request), take, threads); };
  calls::kWrites<Call> ? Write(request.header, ask, threads) : ask();
}

void RemoteStore::JoinIfNew(const Threads& threads) {
  absl::MutexLock lock(join_mutex_);
  if (connection_ == nullptr)
    Join(false, Credentials::FromEnvironment(), threads);
}

void RemoteStore::Dispatch(calls::Any call, const Threads& threads) {
  JoinIfNew(threads);
  std::visit([&](auto* chosen) { Do(*chosen, threads); }, call);
}

void RemoteStore::Write(pb::Header& header, absl::FunctionRef<void()> ask,
                        const Threads& threads) {
  absl::MutexLock lock(write_mutex_);
  SendSteps(threads);
  header.sequence = ++sequence_;
  ask();
  acknowledged_ = header.sequence;
}

void RemoteStore::Settle(const Threads& threads) {
  if (!has_unanswered_steps_) return;
  absl::MutexLock lock(write_mutex_);
  SendSteps(threads);
}

}  // namespace carls
