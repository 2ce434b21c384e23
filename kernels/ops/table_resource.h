#pragma once

#include <memory>
#include <string>

#include "kernels/client/client.h"
#include "kernels/model/options.h"
#include "kernels/remote/remote_store.h"
#include "kernels/store/local_store.h"
#include "tensorflow/core/framework/resource_base.h"

namespace carls {

// What a table's handle refers to.
class TableResource : public tensorflow::ResourceBase {
 public:
  // An empty address means this process.
  TableResource(const TableOptions& options, bool auto_apply,
                const std::string& address, int64_t timeout_ms);
  // Sends a remote table's waiting step, as other clients will read its effect.
  ~TableResource() override;

  Client& table() { return *table_; }
  // One of these two is null.
  LocalStore* local() const { return local_; }
  RemoteStore* remote() const { return remote_; }
  std::string DebugString() const override;

  static bool AnyWasRemote();

 private:
  LocalStore* local_ = nullptr;
  RemoteStore* remote_ = nullptr;
  std::shared_ptr<Client> table_;
};

}  // namespace carls
