#pragma once

#include "kernels/scan/query.h"
#include "kernels/search/search.h"

namespace carls {

// Whether a request's queries are better audited after its call than in it.
bool IsAuditedLater(const SearchRequest& request, const Threads& threads);

// Has the table's auditor search again for one of the request's queries.
void AuditLater(const Searched& table, const SearchRequest& request,
                const Ranking& ranking, const Query& query,
                const Threads& threads);

}  // namespace carls
