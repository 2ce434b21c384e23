#ifndef CARLS_KERNELS_SEARCH_AUDIT_H_
#define CARLS_KERNELS_SEARCH_AUDIT_H_

#include "kernels/base/threads.h"
#include "kernels/index/cells.h"
#include "kernels/index/evidence.h"
#include "kernels/search/outlook.h"
#include "kernels/search/query.h"

namespace carls {

// Answers the queries exactly, and adds what that shows to `evidence`.
void AuditQueries(const Ranking& ranking, const Cells& cells,
                  const Outlook& outlook, Evidence& evidence, float recall,
                  Queries queries, Answer answer, const Threads& threads);

}  // namespace carls

#endif  // CARLS_KERNELS_SEARCH_AUDIT_H_
