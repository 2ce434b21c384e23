#include "kernels/ops/table_resource.h"

#include <atomic>

#include "absl/strings/str_cat.h"
#include "kernels/remote/last_steps.h"

namespace carls {
namespace {

std::atomic<bool> any_was_remote = false;

}  // namespace

TableResource::TableResource(const TableOptions& options, bool auto_apply,
                             const std::string& address, int64_t timeout_ms) {
  if (address.empty()) {
    auto store = std::make_unique<LocalStore>(options);
    local_ = store.get();
    table_ = std::make_shared<Client>(options, std::move(store), auto_apply);
    return;
  }
  auto store = std::make_unique<RemoteStore>(options, address, timeout_ms);
  remote_ = store.get();
  table_ = std::make_shared<Client>(options, std::move(store), auto_apply);
  any_was_remote = true;
  WatchTable(table_, remote_);
}

TableResource::~TableResource() {
  if (remote_ != nullptr) RetireTable(table_.get());
}

std::string TableResource::DebugString() const {
  return absl::StrCat("Table \"", table_->options().name, "\"");
}

bool TableResource::AnyWasRemote() { return any_was_remote; }

}  // namespace carls
