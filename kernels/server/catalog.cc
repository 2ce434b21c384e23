#include "kernels/server/catalog.h"

#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/config/config.h"
#include "kernels/model/options.h"
#include "kernels/service/codec.h"
#include "kernels/store/calls.h"

namespace carls {

void Catalog::Adopt(std::unique_ptr<HostedTable> table) {
  absl::MutexLock lock(mutex_);
  tables_[table->options().name] = std::move(table);
}

absl::StatusOr<HostedTable*> Catalog::Open(const std::string& name,
                                           absl::string_view config) {
  constexpr int64_t kLongestName = 1024;
  constexpr int64_t kLongestConfig = 1 << 20;
  CARLS_RETURN_IF_ERROR(CheckRange("The length of the table's name",
                                   name.size(), 1, kLongestName));
  CARLS_RETURN_IF_ERROR(
      CheckRange("The length of the config", config.size(), 0, kLongestConfig));
  CARLS_ASSIGN_OR_RETURN(TableOptions options, ParseTableOptions(config));
  options.name = name;
  absl::MutexLock lock(mutex_);
  if (const auto found = tables_.find(name); found != tables_.end())
    return found->second.get();
  auto table = std::make_unique<HostedTable>(options, Ledger{NewId(), {}},
                                             budget_, log_);
  // An empty write claims the memory of an empty table, and has it saved.
  CARLS_RETURN_IF_ERROR(table->Write(
      0, 0, [&](int64_t) { return table->store().Run(calls::Add(), {}); }));
  return tables_.emplace(name, std::move(table)).first->second.get();
}

absl::StatusOr<HostedTable*> Catalog::Find(const std::string& name,
                                           int64_t id) const {
  absl::ReaderMutexLock lock(mutex_);
  const auto found = tables_.find(name);
  if (found != tables_.end() && (id == 0 || id == found->second->id()))
    return found->second.get();
  if (id == 0)
    return absl::FailedPreconditionError(
        absl::StrCat("The server has no table \"", name, "\"."));
  return absl::FailedPreconditionError(absl::StrCat(
      "The server has lost table \"", name,
      "\": it was restarted without that table's data. To go on, make a new "
      "Table of that name and restore it from a save."));
}

std::vector<HostedTable*> Catalog::All() const {
  absl::ReaderMutexLock lock(mutex_);
  std::vector<HostedTable*> all;
  for (const auto& [name, table] : tables_) all.push_back(table.get());
  return all;
}

}  // namespace carls
