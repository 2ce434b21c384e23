#pragma once

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "kernels/client/client.h"

namespace carls {

// Saves distinct tables, each on a thread of its own. The local ones are saved
// as they were at one instant, and the remote ones as their servers get the
// request just after. run(i, save) must call save(succession, sink) for table
// i.
using SaveOne = absl::FunctionRef<void(calls::Succession, ByteSink)>;
void SaveJointly(absl::Span<Client* const> tables,
                 absl::FunctionRef<void(size_t, SaveOne)> run,
                 const Threads& threads);

// Restores distinct local tables from their links, all at one instant or none.
// run(i, restore) must call restore(call) for table i.
using RestoreOne = absl::FunctionRef<void(calls::Restore)>;
void RestoreJointly(absl::Span<Client* const> tables,
                    absl::FunctionRef<void(size_t, RestoreOne)> run,
                    const Threads& threads);

}  // namespace carls
