#pragma once

#include "kernels/search/probes.h"

namespace carls {

// Answers the queries exactly, and adds what that shows to the evidence.
void AuditQueries(const Probing& probing, Queries queries, Answer answer);

}  // namespace carls
