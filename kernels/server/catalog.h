#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/limits.h"
#include "kernels/config/config.h"
#include "kernels/server/hosted_table.h"
#include "kernels/service/codec.h"
#include "kernels/table/replicas.h"

namespace carls {

// A server's tables by name. Safe to call from many threads.
class Catalog {
 public:
  using Entry = std::shared_ptr<HostedTable>;
  // Makes a drop last. It has not happened unless it calls `forget`.
  using Eraser =
      std::function<void(HostedTable&, absl::FunctionRef<void()> forget)>;

  const std::shared_ptr<Budget>& budget() const { return budget_; }
  // Comes before the first table, if their rows are to lie there.
  void UseDisk(std::shared_ptr<Disk> disk) {
    budget_ = (disk_ = std::move(disk))->budget();
  }
  // An empty table in this catalog's memory and on its disk, for Adopt.
  Entry Make(TableOptions options, const Ledger& ledger, WriteLog* log) const {
    options.disk = disk_;
    return std::make_shared<HostedTable>(options, ledger, budget_, log);
  }

  // Comes before the first Open, if the tables are to outlast the server.
  void KeepIn(WriteLog& log, Eraser eraser) {
    log_ = &log;
    eraser_ = std::move(eraser);
  }
  // Adds a table whose name is new.
  void Adopt(Entry table) {
    absl::MutexLock lock(mutex_);
    tables_[table->options().name] = std::move(table);
  }

  // From now on it holds just these, and clients create and drop none.
  // New calls wait while they take `changes`, so all tables change together.
  void Mirror(const std::vector<Entry>& replicas,
              const std::vector<ReplicaChange>& changes,
              const Threads& threads) {
    // The old ones are freed without the lock.
    std::map<std::string, Entry> tables;
    for (const Entry& table : replicas) tables[table->options().name] = table;
    absl::MutexLock lock(mutex_);
    ApplyChanges(changes, threads);
    tables_.swap(tables);
    mirrors_ = true;
  }

  // The table of this name, which is created with `config` if there is none.
  Entry Open(const std::string& name, absl::string_view config) {
    constexpr int64_t kLongestName = 1024;
    constexpr int64_t kLongestConfig = 1 << 20;
    CheckRange("The length of the table's name", name.size(), 1, kLongestName);
    CheckRange("The length of the config", config.size(), 0, kLongestConfig);
    TableOptions options = ParseTableOptions(config);
    options.name = name;
    absl::MutexLock lock(mutex_);
    if (const auto found = tables_.find(name); found != tables_.end())
      return found->second;
    if (mirrors_)
      Fail(Code::kFailedPrecondition, NoSuchTable(name),
           " It follows an archive, and creates none.");
    auto table = Make(options, Ledger{NewId(), {}}, log_);
    // An empty write claims the memory of an empty table, and has it saved.
    table->Write(0, 0, [&](int64_t) { table->store().Run(calls::Add(), {}); });
    return tables_.emplace(name, std::move(table)).first->second;
  }

  // In these two, an `id` of 0 matches any.
  Entry Find(const std::string& name, int64_t id) const {
    absl::ReaderMutexLock lock(mutex_);
    const auto found = tables_.find(name);
    if (found != tables_.end() && (id == 0 || id == found->second->id()))
      return found->second;
    if (id == 0) Fail(Code::kFailedPrecondition, NoSuchTable(name));
    Fail(Code::kFailedPrecondition, "The server has lost table \"", name,
         "\": it was dropped, or the server was restarted without its data. To "
         "go "
         "on, make a new Table of that name and restore it from a save.");
  }

  // Reads under way finish first, and then free the rows.
  void Drop(const std::string& name, int64_t id) {
    absl::MutexLock one_at_a_time(drop_mutex_);
    const Entry table = Find(name, id);
    if (table->is_replica())
      Fail(Code::kFailedPrecondition, "Table \"", name,
           "\" cannot be dropped: the server follows an archive.");
    table->RefuseWrites(absl::FailedPreconditionError(
        absl::StrCat("Table \"", name, "\" is being dropped.")));
    bool gone = false;
    const absl::Cleanup undo = [&] {
      if (!gone) table->RefuseWrites(absl::OkStatus());
    };
    const auto forget = [&] {
      absl::MutexLock lock(mutex_);
      gone = tables_.erase(name);
    };
    if (eraser_) return eraser_(*table, forget);
    forget();
  }

  std::vector<Entry> All() const {
    absl::ReaderMutexLock lock(mutex_);
    std::vector<Entry> all;
    for (const auto& [name, table] : tables_) all.push_back(table);
    return all;
  }

 private:
  std::string NoSuchTable(const std::string& name) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    constexpr size_t kLongestList = 1000;
    std::string list;
    size_t left = tables_.size();
    for (auto next = tables_.begin(); left > 0 && list.size() < kLongestList;
         ++next, --left)
      absl::StrAppend(&list, list.empty() ? "\"" : ", \"", next->first, "\"");
    if (left > 0) absl::StrAppend(&list, " and ", left, " more");
    return absl::StrCat("The server has no table \"", name, "\". It has ",
                        list.empty() ? "none" : list, ".");
  }

  std::shared_ptr<Disk> disk_;
  std::shared_ptr<Budget> budget_ = std::make_shared<Budget>();
  WriteLog* log_ = nullptr;
  Eraser eraser_;
  absl::Mutex drop_mutex_;
  mutable absl::Mutex mutex_ ABSL_ACQUIRED_AFTER(drop_mutex_);
  std::map<std::string, Entry> tables_ ABSL_GUARDED_BY(mutex_);
  bool mirrors_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace carls
