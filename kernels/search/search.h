#pragma once

#include "kernels/base/background_job.h"
#include "kernels/base/threads.h"
#include "kernels/index/search_index.h"
#include "kernels/model/keys.h"
#include "kernels/model/options.h"
#include "kernels/model/search_request.h"
#include "kernels/rows/live_rows.h"
#include "kernels/scan/query.h"
#include "kernels/search/popularity.h"

namespace carls {

// A table as its searches see it.
struct Searched {
  // Guards the next three. A search takes it for itself, a moment at a time.
  absl::Mutex& mutex;
  const LiveRows& rows;
  const Progress& progress;
  const std::shared_ptr<const Rows>& outside_tags;
  const TableOptions& options;
  SearchIndex& index;
  Popularity& popularity;
  BackgroundJob& auditor;
};

// calls::Search, for finite queries. Codes only rule rows out: every score
// comes from the stored floats.
void Search(const Searched& table, const SearchRequest& request,
            const KeySink& keys, absl::Span<float> scores,
            const Threads& threads);

// calls::Score, for finite queries.
void ScoreKeys(const Searched& table, absl::Span<const float> queries,
               KeyLists keys, std::optional<bool> cosine,
               absl::Span<float> scores, const Threads& threads);

// Whether a request's queries are better audited after its call than in it.
bool IsAuditedLater(const SearchRequest& request, const Threads& threads);

// Has the table's auditor search again for one of the request's queries.
void AuditLater(const Searched& table, const SearchRequest& request,
                const Ranking& ranking, const Query& query,
                const Threads& threads);

}  // namespace carls
