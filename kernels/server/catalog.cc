#include "kernels/server/catalog.h"

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/config/config.h"
#include "kernels/service/codec.h"

namespace carls {

void Catalog::Adopt(Entry table) {
  absl::MutexLock lock(mutex_);
  tables_[table->options().name] = std::move(table);
}

void Catalog::Mirror(const std::vector<Entry>& replicas,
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

Catalog::Entry Catalog::Open(const std::string& name,
                             absl::string_view config) {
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

std::string Catalog::NoSuchTable(const std::string& name) const {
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

Catalog::Entry Catalog::Find(const std::string& name, int64_t id) const {
  absl::ReaderMutexLock lock(mutex_);
  const auto found = tables_.find(name);
  if (found != tables_.end() && (id == 0 || id == found->second->id()))
    return found->second;
  if (id == 0) Fail(Code::kFailedPrecondition, NoSuchTable(name));
  Fail(
      Code::kFailedPrecondition, "The server has lost table \"", name,
      "\": it was dropped, or the server was restarted without its data. To go "
      "on, make a new Table of that name and restore it from a save.");
}

void Catalog::Drop(const std::string& name, int64_t id) {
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

std::vector<Catalog::Entry> Catalog::All() const {
  absl::ReaderMutexLock lock(mutex_);
  std::vector<Entry> all;
  for (const auto& [name, table] : tables_) all.push_back(table);
  return all;
}

}  // namespace carls
