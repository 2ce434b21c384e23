#include "kernels/ops/table_resource.h"

#include <atomic>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_map.h"
#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "kernels/io/guarded.h"

namespace carls {
namespace {

using WeakTable = tensorflow::core::WeakPtr<TableResource>;

struct RemoteTables {
  std::atomic<bool> any = false;
  absl::Mutex mutex;
  absl::flat_hash_map<TableResource*, WeakTable> live ABSL_GUARDED_BY(mutex);
};
absl::NoDestructor<RemoteTables> remote_tables;

}  // namespace

TableResource::TableResource(const TableOptions& options, bool auto_apply,
                             const std::string& address, int64_t timeout_ms) {
  if (address.empty()) {
    auto store = std::make_unique<LocalStore>(options);
    local_ = store.get();
    table_.emplace(options, std::move(store), auto_apply);
    return;
  }
  auto store = std::make_unique<RemoteStore>(options, address, timeout_ms);
  remote_ = store.get();
  table_.emplace(options, std::move(store), auto_apply);
  remote_tables->any = true;
  absl::MutexLock lock(remote_tables->mutex);
  remote_tables->live.emplace(this, WeakTable(this));
}

TableResource::~TableResource() {
  if (remote_ == nullptr) return;
  FlushOrWarn();
  absl::MutexLock lock(remote_tables->mutex);
  remote_tables->live.erase(this);
}

std::string TableResource::DebugString() const {
  return absl::StrCat("Table \"", table_->options().name, "\"");
}

bool TableResource::AnyWasRemote() { return remote_tables->any; }

void TableResource::FlushRemote(const std::string& address) {
  std::vector<tensorflow::core::RefCountPtr<TableResource>> tables;
  {
    absl::MutexLock lock(remote_tables->mutex);
    for (const auto& [key, weak] : remote_tables->live)
      tables.push_back(weak.GetNewRef());
  }
  for (const auto& table : tables) {
    if (table && (address.empty() || address == table->remote_->address()))
      table->FlushOrWarn();
  }
}

// Nobody is there to catch an error, or expects a wait for a server that is
// away.
void TableResource::FlushOrWarn() {
  remote_->SetRetries(false);
  const absl::Status status =
      Guarded([&] { return table_->Current({}).status(); });
  remote_->SetRetries(true);
  if (!status.ok())
    LOG(ERROR) << DebugString() << " could not send its last step. "
               << status.message();
}

}  // namespace carls
