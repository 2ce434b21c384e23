#pragma once

#include "kernels/base/threads.h"
#include "kernels/index/cells.h"
#include "kernels/index/evidence.h"
#include "kernels/scan/query.h"
#include "kernels/search/outlook.h"

namespace carls {

// Answers the queries exactly, and adds what that shows to `evidence`.
void AuditQueries(const Ranking& ranking, const Cells& cells,
                  const Outlook& outlook, Evidence& evidence, float recall,
                  Queries queries, Answer answer, const Threads& threads);

}  // namespace carls
