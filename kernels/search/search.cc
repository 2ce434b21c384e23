#include "kernels/search/search.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/memory.h"
#include "kernels/base/threads.h"
#include "kernels/scan/exact.h"
#include "kernels/scan/filter.h"
#include "kernels/scan/query.h"
#include "kernels/search/approximate.h"

namespace carls {
namespace {

// One call of Search, at one instant. It sends each query the cheapest way to
// its answer.
class Dispatcher {
 public:
  // Needs the table's lock, and does all that the instant alone cannot.
  Dispatcher(const Searched& table, const SearchRequest& request,
             const KeySink& keys, absl::Span<float> scores,
             const Threads& threads)
      : table_(table),
        request_(request),
        keys_(keys),
        scores_(scores),
        threads_(threads),
        version_(table.index.version()),
        rows_(table.rows, table.mutex),
        ranking_{
            rows_, table.options.key_type, request.k,
            request.cosine.value_or(table.progress.cosine),
            // Neighbours are alike in their values alone.
            table.options.bias && request.own.empty()
                ? request.loss_temperature.value_or(table.progress.temperature)
                : 0},
        approximate_(request.recall < 1 &&
                     SearchIndex::IsWorthDividing(rows_.size())),
        filters_(rows_, table.outside_tags, request, threads),
        excluded_(table.rows->Find(request.filters.exclude->keys, threads)),
        own_(table.rows->Find(request.own, threads)),
        among_(table.rows->Find(
            HasOwnLists() ? request.filters.among->keys : Keys(), threads)),
        own_values_(request.reads_own ? rows_.dim() : 0) {
    for (const auto& [filter, numbers] : filters_.groups())
      Sort(filter, numbers);
  }

  const Instant& rows() const { return rows_; }
  // Needs the table's lock.
  bool IsCurrent() const { return version_ == table_.index.version(); }
  SearchIndex::Use use() const {
    constexpr size_t kManyQueries = 64;
    return {request_.recall < 1, ranking_.cosine,
            request_.is_audit || request_.query_count() >= kManyQueries,
            request_.is_audit};
  }
  bool NeedsCells() const { return !scanned_.empty(); }

  // But for their lag, the cells are those of its instant.
  void Scan(const Cells& cells, const SearchIndex::Lag* lag) {
    if (lag == nullptr) return Scan(ranking_, cells, *this);
    std::vector<std::vector<Scored>> of_lag(request_.query_count());
    const auto keep = [&](const Query& query, absl::Span<const Scored> best) {
      of_lag[query.number].assign(best.begin(), best.end());
    };
    ScanList(ranking_, lag->rows, scanned_, keep, threads_);
    Ranking of_cells = ranking_;
    of_cells.lag = lag;
    Scan(of_cells, cells,
         [&](const Query& query, absl::Span<const Scored> best) {
           const std::vector<Scored>& others = of_lag[query.number];
           std::vector<Scored> all(best.size() + others.size());
           const Instant::Reader reader(rows_);
           std::merge(best.begin(), best.end(), others.begin(), others.end(),
                      all.begin(), [&](Scored a, Scored b) {
                        return ranking_.Before(a, b);
                      });
           (*this)(query, absl::MakeSpan(all).subspan(0, ranking_.k));
         });
  }

  // Answers the queries that need no cells.
  void Finish() {
    if (request_.is_audit) return;
    threads_.For(jobs_.size(), 1, [&](size_t job, size_t) { Do(jobs_[job]); });
    if (request_.recall < 1)
      table_.index.set_recall(1 - missed_ / queries_.size());
    if (audited_later_ != nullptr)
      AuditLater(table_, request_, ranking_, *audited_later_, threads_);
  }

  // An Answer.
  void operator()(const Query& query, absl::Span<const Scored> best) const {
    constexpr size_t kAhead = 8;
    if (!request_.is_audit) {
      Misses& misses = table_.rows.misses();
      if (best.empty()) ++misses.empty_results;
      if (query.norm == 0 && request_.popular) ++misses.fallbacks;
    }
    const Instant::Reader reader(rows_);
    for (size_t i = 0, place = query.number * ranking_.k; i < ranking_.k;
         ++i, ++place) {
      if (i + kAhead < best.size()) rows_.PrefetchRecord(best[i + kAhead].row);
      const bool found = i < best.size();
      keys_(place, found ? rows_.key(best[i].row) : table_.options.padding_key);
      scores_[place] = found ? best[i].score : -INFINITY;
      if (request_.ranks.empty()) continue;
      request_.ranks[place] = found && query.norm == 0 && ZerosGoByCount()
                                  ? rows_.count(best[i].row)
                                  : double{scores_[place]};
    }
  }

 private:
  // Queries that share a list of rows. All are zero, or none is.
  using Job = std::vector<const Query*>;

  void Scan(const Ranking& ranking, const Cells& cells, Answer answer) {
    if (!approximate_)
      return void(ScanCells(ranking, cells, scanned_, answer, threads_));
    Job probed, exact;
    for (auto first = scanned_.begin(), last = first; first != scanned_.end();
         first = last) {
      const Filter& filter = *(*first)->filter;
      last = std::find_if(first, scanned_.end(), [&](const Query* query) {
        return query->filter != &filter;
      });
      // Most queries are far from a topic's rows, and would each visit much of
      // the table in an order of their own. An exact search shares that.
      constexpr int kLeastSharing = 4;
      const bool listed = IsBetterListed(ranking, filter, last - first, false);
      const bool shares = last - first >= kLeastSharing &&
                          (listed || !ranking.cosine) &&
                          FollowsCells(ranking, cells, filter);
      Job& job = !shares ? probed : listed ? jobs_.emplace_back() : exact;
      job.insert(job.end(), first, last);
    }
    ScanCells(ranking, cells, exact, answer, threads_);
    // In parts, so that each gains from the audits of those before.
    constexpr size_t kAtOnce = 2048;
    for (size_t first = 0; first < probed.size(); first += kAtOnce)
      Probe(ranking, cells, Queries(probed).subspan(first, kAtOnce), answer);
  }

  void Probe(const Ranking& ranking, const Cells& cells, Queries queries,
             Answer answer) {
    Evidence& evidence = table_.index.evidence();
    size_t due = 0;
    if (request_.is_audit) {
      due = queries.size();
    } else if (!IsAuditedLater(request_, threads_)) {
      due = evidence.TakeAudits(queries.size());
    } else if (!table_.auditor.IsBusy() && evidence.TakeAudits(1) > 0) {
      audited_later_ = queries[Fingerprint(BytesOf(queries[0]->values.data())) %
                               queries.size()];
    }
    // The queries that are due an audit are spread over the batch.
    Job audited, others;
    for (size_t i = 0; i < queries.size(); ++i)
      (i * due % queries.size() < due ? audited : others).push_back(queries[i]);
    missed_ += ProbeCells({ranking, cells, evidence, request_.recall, threads_},
                          std::move(audited), std::move(others), answer);
  }

  bool HasOwnLists() const {
    return request_.filters.among && request_.filters.among->size() != 1;
  }

  // A stored row of zeros has no neighbours of its own either.
  bool ZerosGoByCount() const {
    return request_.popular || !request_.own.empty();
  }

  bool LacksOwnRow(size_t q) const {
    if (request_.own.empty()) return false;
    return request_.reads_own ? own_[q] == kNoRow
                              : request_.own[q] == table_.options.padding_key;
  }

  // Good until the next call.
  absl::Span<const float> InputOf(size_t q) const {
    const size_t dim = rows_.dim();
    if (!request_.reads_own) return request_.queries.subspan(q * dim, dim);
    if (own_[q] == kNoRow) {
      std::fill(own_values_.begin(), own_values_.end(), 0.0f);
    } else {
      table_.rows->storage().Read(own_[q], own_values_.data());
    }
    return own_values_.span();
  }

  void Sort(const Filter& filter, absl::Span<const size_t> numbers) {
    Job zeros, others;
    for (size_t q : numbers) {
      const Query& query = MakeQuery(q, filter);
      if (LacksOwnRow(q) && !(request_.popular && query.norm == 0)) {
        (*this)(query, {});
      } else if (HasOwnLists()) {
        jobs_.push_back({&query});
      } else {
        (query.norm == 0 ? zeros : others).push_back(&query);
      }
    }
    // Popularity knows only the table as it is now.
    if (!zeros.empty())
      ZerosGoByCount() ? Do(zeros) : jobs_.push_back(std::move(zeros));
    if (others.empty()) return;
    if (IsBetterListed(ranking_, filter, others.size(), approximate_)) {
      jobs_.push_back(std::move(others));
    } else {
      scanned_.insert(scanned_.end(), others.begin(), others.end());
    }
  }

  const Query& MakeQuery(size_t q, const Filter& filter) {
    const auto starts = request_.filters.exclude->starts;
    std::vector<RowId> excluded(excluded_.data() + starts[q],
                                excluded_.data() + starts[q + 1]);
    if (!request_.own.empty()) excluded.push_back(own_[q]);
    excluded.erase(std::remove(excluded.begin(), excluded.end(), kNoRow),
                   excluded.end());
    return queries_.emplace_back(q, InputOf(q), ranking_.cosine, filter,
                                 std::move(excluded), ranking_.temperature);
  }

  std::vector<RowId> ListFor(const Query& query) const {
    if (!HasOwnLists()) return query.filter->List();
    const auto starts = request_.filters.among->starts.subspan(query.number);
    const RowSet among(rows_.size(),
                       among_.span().subspan(starts[0], starts[1] - starts[0]));
    const Instant::Reader reader(rows_);
    std::vector<RowId> list;
    std::copy_if(among.rows().begin(), among.rows().end(),
                 std::back_inserter(list),
                 [&](RowId row) { return query.filter->Passes(row); });
    return list;
  }

  void Do(const Job& job) const {
    threads_.ThrowIfCancelled();
    const Query& first = *job[0];
    if (first.norm > 0 || (ranking_.temperature > 0 && !ZerosGoByCount()))
      return ScanList(ranking_, ListFor(first), job, *this, threads_);
    // A query of zeros ties with every row, which no screen can help with.
    size_t needed = 0;
    for (const Query* query : job)
      needed = std::max(needed, ranking_.k + query->excluded.size());
    const std::vector<RowId> leaders =
        ZerosGoByCount() && !HasOwnLists()
            ? table_.popularity.Top(ranking_, *first.filter, needed)
            : Popularity::TopOf(ranking_, ListFor(first), needed,
                                ZerosGoByCount());
    std::vector<Scored> best;
    for (const Query* query : job) {
      threads_.ThrowIfCancelled();
      best.clear();
      for (size_t i = 0; i < leaders.size() && best.size() < ranking_.k; ++i) {
        if (!query->Excludes(leaders[i])) best.push_back({0, leaders[i]});
      }
      (*this)(*query, best);
    }
  }

  const Searched& table_;
  const SearchRequest& request_;
  const KeySink& keys_;
  const absl::Span<float> scores_;
  const Threads& threads_;
  const uint64_t version_;
  const Instant rows_;
  const Ranking ranking_;
  const bool approximate_;
  const Filters filters_;
  const Buffer<RowId> excluded_, own_, among_;
  const Buffer<float> own_values_;
  std::deque<Query> queries_;
  std::vector<const Query*> scanned_;
  std::vector<Job> jobs_;
  const Query* audited_later_ = nullptr;
  double missed_ = 0;
};

}  // namespace

void Search(const Searched& table, const SearchRequest& request,
            const KeySink& keys, absl::Span<float> scores,
            const Threads& threads) {
  if (request.queries.empty()) return;
  // A row of denormals still has a direction.
  const ScopedFloatMode keep_denormals(FE_DFL_ENV);
  std::optional<Dispatcher> search;
  const auto now = [&]() -> const Instant& {
    const SharedLock lock(table.mutex);
    if (!search || !search->IsCurrent())
      search.emplace(table, request, keys, scores, threads);
    return search->rows();
  };
  now();
  // A write may come before its turn at the index does. It then starts anew.
  if (search->NeedsCells())
    table.index.Read(table.mutex, now, search->use(), threads,
                     [&](const Cells& cells, const SearchIndex::Lag* lag) {
                       search->Scan(cells, lag);
                     });
  search->Finish();
}

void ScoreKeys(const Searched& table, absl::Span<const float> queries,
               KeyLists keys, std::optional<bool> asked,
               absl::Span<float> scores, const Threads& threads) {
  const ScopedFloatMode keep_denormals(FE_DFL_ENV);
  std::optional<SharedLock> lock(std::in_place, table.mutex);
  const Instant now(table.rows, table.mutex);
  const Filter any(now, {}, nullptr, {});
  const Buffer<RowId> found = table.rows->Find(keys.keys, threads);
  const Ranking ranking = {now, table.options.key_type, 1,
                           asked.value_or(table.progress.cosine),
                           table.options.bias * table.progress.temperature};
  lock.reset();
  const size_t dim = now.dim();
  std::fill(scores.begin(), scores.end(), -INFINITY);
  // By keys and not by queries, since one query may have them all.
  threads.For(found.size(), Grain(dim), [&](size_t begin, size_t end) {
    std::vector<RowId> rows;
    std::vector<size_t> places;
    for (size_t place = begin; place < end;) {
      const size_t q =
          std::upper_bound(keys.starts.begin(), keys.starts.end(), place) -
          keys.starts.begin() - 1;
      const Query query(q, queries.subspan(q * dim, dim), ranking.cosine, any,
                        {}, ranking.temperature);
      rows.clear();
      places.clear();
      for (; place < std::min<size_t>(end, keys.starts[q + 1]); ++place) {
        if (found[place] == kNoRow) continue;
        rows.push_back(found[place]);
        places.push_back(place);
      }
      for (size_t first = 0; first < rows.size(); first += RowTile::kMostRows) {
        RowTile tile(ranking, absl::MakeSpan(rows).subspan(first));
        double own[RowTile::kMostRows];
        tile.Score(query, own);
        for (size_t i = 0; i < tile.rows().size(); ++i)
          scores[places[first + i]] = own[i] * query.unit;
      }
    }
  });
}

bool IsAuditedLater(const SearchRequest& request, const Threads& threads) {
  // In a batch, audits share their reading, and all threads are at work.
  constexpr size_t kMostQueries = 8;
  return threads.count() > 1 && request.query_count() <= kMostQueries;
}

void AuditLater(const Searched& table, const SearchRequest& request,
                const Ranking& ranking, const Query& query,
                const Threads& threads) {
  // A request for this query alone, with all that it refers to.
  struct Copy {
    std::vector<float> values;
    std::deque<OwnedKeys> keys;
    std::deque<std::vector<int64_t>> starts;
    SearchRequest request;
  };
  const auto copy = std::make_shared<Copy>();
  copy->values = query.values;
  SearchRequest& later = copy->request;
  later = {copy->values, request.k, ranking.cosine};
  if (ranking.temperature > 0) later.loss_temperature = ranking.temperature;
  for (float& value : copy->values)
    value *= query.unit * later.loss_temperature.value_or(1);
  later.recall = request.recall;
  later.is_audit = true;
  const auto keep = [&](Keys keys) {
    copy->starts.push_back({0, static_cast<int64_t>(keys.size())});
    return KeyLists{copy->keys.emplace_back(keys).keys(), copy->starts.back()};
  };
  if (!request.own.empty())
    later.own = keep(request.own.subspan(query.number, 1)).keys;
  for (const FilterKind& kind : kFilterKinds) {
    if (const std::optional<KeyLists>& lists = request.filters.*kind.lists)
      later.filters.*kind.lists = keep((*lists)[query.number]);
  }
  table.auditor.Start(threads, [table, copy](const Threads& own) {
    std::vector<float> scores(copy->request.k);
    const KeySink ignore = [](size_t, Key) {};
    Search(table, copy->request, ignore, absl::MakeSpan(scores), own);
  });
}

}  // namespace carls
