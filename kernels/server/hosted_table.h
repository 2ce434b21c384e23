#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "generated/protos.h"
#include "kernels/format/file_header.h"
#include "kernels/model/options.h"
#include "kernels/platform/guarded.h"
#include "kernels/rows/budget.h"
#include "kernels/server/ledger.h"
#include "kernels/server/write_log.h"
#include "kernels/service/messages.h"
#include "kernels/store/calls.h"
#include "kernels/store/local_store.h"
#include "kernels/table/table.h"

namespace carls {

inline int64_t FingerprintOf(const ByteSource& file) {
  constexpr uint64_t kAtOnce = 1 << 20;
  uint64_t fingerprint = 0;
  for (uint64_t offset = 0; offset < file.size(); offset += kAtOnce) {
    std::string bytes = file.ReadUpTo(offset, kAtOnce);
    fingerprint = Fingerprint(bytes.append(BytesOf(&fingerprint)));
  }
  return fingerprint;
}

// A table on a server: a store, its place in the log, and the last write of
// each client.
class HostedTable {
 public:
  // Without a `log`, the table ends with the server.
  HostedTable(const TableOptions& options, const Ledger& ledger,
              std::shared_ptr<Budget> budget, WriteLog* log = nullptr)
      : HostedTable(std::make_shared<Table>(options, Table::Role::kReader,
                                            std::make_unique<LocalStore>(
                                                options, std::move(budget))),
                    ledger, log) {}

  HostedTable(std::shared_ptr<Table> table, const Ledger& ledger, WriteLog* log)
      : table_(std::move(table)),
        id_(ledger.table_id),
        log_(log),
        position_(ledger.position) {
    receipts_.Add(ledger.writes);
    store_.removals().Extend(ledger.removals);
  }

  // Serves a Table::Replica, and refuses writes.
  static std::shared_ptr<HostedTable> Replica(std::shared_ptr<Table> replica) {
    const TableOptions& options = replica->options();
    // Clients go on through a restart or a new version, unless their calls
    // would no longer fit.
    const uint64_t id =
        Fingerprint(absl::StrCat(options.dim, options.bias ? "+" : " ",
                                 options.key_type, " ", options.padding_key));
    auto table = std::make_shared<HostedTable>(
        replica, Ledger{static_cast<int64_t>(id >> 1 | 1), {}}, nullptr);
    table->RefuseWrites(absl::FailedPreconditionError(
        absl::StrCat("Table \"", options.name,
                     "\" is read-only: the server follows an archive.")));
    return table;
  }

  const TableOptions& options() const { return options_; }
  int64_t id() const { return id_; }
  pb::TableInfo Describe() {
    calls::Describe call;
    store_.Run(call, {});
    if (log_ != nullptr) call.stats.disk_error = log_->trouble().message();
    pb::TableInfo info = {options_.name, id_, table_->config()};
    Codec codec(Codec::Mode::kWrite, options_);
    Carry(codec, call.stats, info);
    info.last_removal = store_.LastRemoval();
    return info;
  }

  // For reads. Every change goes through Write.
  const std::shared_ptr<Table>& table() const { return table_; }
  Store& store() { return table_->store(); }
  bool is_replica() const { return options_.skips_saved_state; }
  // Waits for a write under way. Later ones fail so, unless this is OK.
  void RefuseWrites(absl::Status refusal) {
    absl::MutexLock lock(write_mutex_);
    refusal_ = std::move(refusal);
  }

  // DataLoss, once, if a crash has lost a write that this client was told of.
  void CheckAcknowledged(const pb::Header& header) {
    if (header.client == 0 || header.acknowledged <= 0 ||
        !receipts_.TakeLoss(header.client, header.acknowledged))
      return;
    Fail(Code::kDataLoss,
         "The server has lost this client's last writes to table \"",
         options_.name,
         "\", as it may if its machine crashes within --sync-every seconds of "
         "them. This call was not run. Later ones see the table as it was "
         "before.");
  }

  // Calls `write` and logs it, unless a write of this client with this number
  // or a later one has succeeded. Client 0 has no such memory. `write` gets the
  // number of the last that did. It may set `answer`, and so does a repeat.
  // If it is a step, it leaves the gradients that it applied in `step`.
  void Write(int64_t client, int64_t sequence,
             absl::FunctionRef<void(int64_t last)> write,
             int64_t* answer = nullptr, const calls::Apply* step = nullptr) {
    absl::MutexLock lock(write_mutex_);
    Raise(refusal_);
    if (log_ != nullptr) Raise(log_->failure());
    const Receipts::Receipt last = receipts_.Open(client);
    if (client != 0 && sequence <= last.sequence) {
      if (answer != nullptr) *answer = last.answer;
      return;
    }
    const int64_t last_removal = store_.LastRemoval();
    const int64_t turned_away = store_.turned_away();
    write(client == 0 ? INT64_MIN : last.sequence);
    receipts_.Set(client, {sequence, answer ? *answer : 0});
    ++writes_;
    if (log_ == nullptr) return;
    // A replay has no limit, and would give those keys rows.
    if (store_.turned_away() != turned_away) step = nullptr;
    // From here on, the table and the log differ unless the entry is written.
    const absl::Status logged = Guarded([&] {
      write_mutex_.AssertHeld();
      Log(client, sequence, last_removal, step);
    });
    if (logged.ok()) return;
    log_->NoteResult(logged);
    Fail(logged.code(), logged.message(),
         " This write has changed the table, and lasts only if the server can "
         "save it later.");
  }

  // Before the table is served: takes its checkpoint, then the log's entries
  // for it.
  void Load(const ByteSource& checkpoint, int64_t mark,
            const Threads& threads) {
    absl::MutexLock lock(write_mutex_);
    mark_ = mark;
    follows_ = mark != 0 ? mark : FingerprintOf(checkpoint);
    // The ledger is written first, so a later mark is not of this log.
    loaded_ = mark <= position_ ? mark : 0;
    store_.Replay(checkpoint, nullptr, threads);
  }

  void Replay(const pb::LogEntry& logged, const Ledger& entry,
              const ByteSource& rows, const Threads& threads) {
    absl::MutexLock lock(write_mutex_);
    if (entry.position > position_) {
      receipts_.Add(entry.writes);
      store_.removals().Extend(entry.removals);
      position_ = entry.position;
    }
    if (entry.position <= loaded_) return;
    const FileHeader header = ReadHeader(rows);
    if (entry.table_id != id_ ||
        (logged.follows && logged.follows != follows_) ||
        (header.base && header.base->mark != mark_)) {
      Fail(Code::kDataLoss, rows.name(),
           " does not follow from the files of table \"", options_.name,
           "\". They were replaced after a crash. To start from them "
           "and lose the writes in the log, remove the *.log files.");
    }
    follows_ = mark_ = entry.position;
    ++writes_;
    calls::Apply step = {{}, logged.step_scale.value_or(1)};
    step.rate_factor = logged.rate_factor.value_or(1);
    step.decay = logged.decay;
    store_.Replay(rows, logged.step_scale ? &step : nullptr, threads);
  }

  int64_t position() {
    absl::MutexLock lock(write_mutex_);
    return position_;
  }

  // Writes a checkpoint's rows. Writers wait only until it has begun.
  using SaveRows = absl::FunctionRef<void(ByteSink)>;
  // Calls `save`, if the table has changed since the last call that succeeded.
  // `save` may use the ledger once it has saved the rows.
  void SaveIfChanged(absl::FunctionRef<void(SaveRows, const Ledger&)> save,
                     const Threads& threads) {
    if (absl::MutexLock lock(write_mutex_); saved_writes_ == writes_) return;
    Ledger ledger;
    int64_t writes = 0;
    const auto save_rows = [&](ByteSink sink) {
      std::unique_lock lock(write_mutex_);
      write_mutex_.AssertHeld();
      ledger = {id_, receipts_.List(), store_.removals().Since(INT64_MIN),
                position_};
      writes = writes_;
      if (mark_ == 0) follows_.reset();  // The log failed at its first write.
      calls::Save checkpoint = {{}, sink, {mark_}, [&] { lock.unlock(); }};
      checkpoint.succession.remember = false;
      store_.Run(checkpoint, threads);
    };
    save(save_rows, ledger);
    absl::MutexLock lock(write_mutex_);
    saved_writes_ = writes;
  }

 private:
  void Log(int64_t client, int64_t sequence, int64_t last_removal,
           const calls::Apply* step)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(write_mutex_) {
    const pb::LogEntry entry = {
        options_.name,
        MessageOf(
            {id_, {{client, sequence}}, store_.removals().Since(last_removal)}),
        step ? std::optional(step->scale) : std::nullopt,
        step ? step->rate_factor : 1,
        step ? step->decay : 0,
        /*synced=*/0,
        follows_};
    const int64_t since = mark_;
    mark_ = log_->Append(entry, [&](int64_t number, ByteSink sink) {
      store_.Log(number, since, step, sink);
    });
    follows_ = position_ = mark_;
    log_->Confirm();
  }

  const std::shared_ptr<Table> table_;
  const TableOptions& options_ = table_->options();
  LocalStore& store_ = *table_->local();
  const int64_t id_;
  WriteLog* const log_;
  Receipts receipts_;

  absl::Mutex write_mutex_;
  absl::Status refusal_ ABSL_GUARDED_BY(write_mutex_);
  // The last entry of the log for this table, and the mark of its rows. That is
  // the same number, unless somebody has put their own file in its place.
  int64_t position_ ABSL_GUARDED_BY(write_mutex_);
  int64_t mark_ ABSL_GUARDED_BY(write_mutex_) = 0;
  // What the next entry follows: the mark, or the fingerprint of a checkpoint
  // without one. Unknown once such a checkpoint has been written anew.
  std::optional<int64_t> follows_ ABSL_GUARDED_BY(write_mutex_) = 0;
  // The entries up to this one are in the checkpoint that was loaded.
  int64_t loaded_ ABSL_GUARDED_BY(write_mutex_) = 0;
  // How many writes there have been, and how many of them a checkpoint holds.
  int64_t writes_ ABSL_GUARDED_BY(write_mutex_) = 0;
  int64_t saved_writes_ ABSL_GUARDED_BY(write_mutex_) = 0;
};

}  // namespace carls
