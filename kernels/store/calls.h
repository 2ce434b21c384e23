// All that can be asked of a store. A call is a whole batch: its arguments, and
// then room for its results. None is B × S × D unless the caller asks for those
// rows, so a store may as well be in another process.
//
// Each has the name of its method in service.proto. From this list follow
// LocalStore's dispatch, RemoteStore and the server's methods.
#pragma once

#include <functional>
#include <variant>

#include "kernels/format/records.h"
#include "kernels/model/assignment.h"
#include "kernels/model/draw.h"
#include "kernels/model/gradient.h"
#include "kernels/model/options.h"
#include "kernels/model/positives.h"
#include "kernels/model/search_request.h"
#include "kernels/model/stats.h"

namespace carls::calls {

struct Describe {
  Stats stats = {};
};

struct Lookup {
  Keys keys;
  Unknown unknown = Unknown::kMean;
  absl::Span<float> values;
  // More rows, which follow those of the keys. One that has gone reads as
  // zeros.
  absl::Span<const RowRef> refs = {};
  bool biased = false;  // See TableOptions::width.
};

// The weighted sum of the rows of each list. Without `weights` each is 1.
struct Pool {
  KeyLists bags;
  absl::Span<const float> weights;
  Unknown unknown = Unknown::kMean;
  absl::Span<float> sums;
  // A local store fills this in.
  KnownRows known = {};
};

// The product of each key's row with the vector of its list, which is the
// gradient of its weight in a Pool.
struct BagDots {
  KeyLists bags;
  absl::Span<const float> vectors;  // Of the table's width.
  Unknown unknown = Unknown::kMean;
  absl::Span<float> products;
};

struct Counts {
  // The count of a key without a row.
  static constexpr int64_t kNoRowCount = -1;
  Keys keys;
  absl::Span<int64_t> counts;
};

// The optimizer's state. A key without a row has what a new row would, and
// padding has zeros.
struct Slots {
  Keys keys;
  absl::Span<float> state;
};

// All rows. It calls allocate(rows) once, for room for the values.
struct Export {
  std::function<float*(int64_t rows)> allocate;
  KeySink keys;
  // Unless it is 0, only so many rows, as MostCommon orders them.
  int64_t most = 0;
  // Whether to fill in `counts` and the similarity, and to end each row in any
  // bias; and whether to fill in the tags.
  bool with_counts = false;
  bool with_tags = false;
  std::vector<int64_t> counts = {};
  bool cosine = false;
  float temperature = 1;
  OwnedKeys tags = {};
  std::vector<int64_t> tag_starts = {};
};

// Fills k places for each query, best first.
struct Search {
  SearchRequest request;
  KeySink keys;
  absl::Span<float> scores;
};

// Each query's score for each key of its list, as a search gives it. That of a
// key without a row is -infinity.
struct Score {
  absl::Span<const float> queries;
  KeyLists keys;
  // Without it, the table's own similarity.
  std::optional<bool> cosine = false;
  absl::Span<float> scores;
};

// Fills n places, the most counted key first. Those left over get the padding
// key and Counts::kNoRowCount.
struct MostCommon {
  size_t n = 0;
  KeySink keys;
  absl::Span<int64_t> counts;
};

// Does now what the next search for less than full recall would.
struct BuildIndex {
  std::optional<bool> cosine = {};  // Without it, the table's own similarity.
};

// Each key's tags, sorted.
struct ListTags {
  Keys keys;
  OwnedKeys tags = {};
  std::vector<int64_t> starts = {};
};

// Makes no row and renews none. There is one list of tags for all keys, or one
// for each. An empty tag is padding.
struct Tag {
  Keys keys;
  KeyLists tags;
  // The keys without a row, but for padding and the keys of other shards.
  int64_t skipped = 0;
};

// Without `tags`, it takes all away.
struct Untag {
  Keys keys;
  std::optional<KeyLists> tags;
};

struct Add {
  Keys keys;
};

struct Remove {
  Keys keys;
};

// Of duplicate keys the last wins.
struct Assign {
  Assignment assignment;
};

// One optimizer step on the sum of the gradients.
struct Apply {
  // Measured, and finite. A local store leaves what it has applied of them, and
  // a remote one may consume them.
  absl::Span<Gradient> gradients;
  float scale = 1;
  StepReport* report = nullptr;  // Filled in unless it is null.
  // Unless it is 0, these replicas all hold the gradients, and each applies
  // them. A server takes those of each round once.
  int64_t group = 0;
  // Whether a remote store may leave it to its next call or Settle.
  bool may_wait = false;
  // This step alone runs at the learning rate times this, which is above 0.
  float rate_factor = 1;
  // Unless the optimizer has a weight_decay, each row of the step first loses
  // this share of its values.
  float decay = 0;
};

struct SetLearningRate {
  float rate = 0;
};

// Each key's clock when it was last used, or -1 without a row.
struct LastSeen {
  Keys keys;
  absl::Span<int64_t> times;
};

// Its first call dates all rows with its value. Later ones cannot go back.
struct SetClock {
  int64_t clock = 0;
};

// Removes the rows that were last seen before, or counted less often than,
// these. A time beyond the clock's next tick is refused.
struct Prune {
  int64_t seen_before = 0;
  int64_t min_count = 0;
  int64_t removed = 0;
};

// As ScaledCount does, also for the keys that have no row yet.
struct ScaleCounts {
  double factor = 1;
};

// Each key's weight in a draw, which without a row is what a new row's would
// be.
struct Weigh {
  Sampler sampler;
  Keys keys;
  absl::Span<double> weights;
  double total = 0;  // The weight of all rows.
};

struct DrawSample {
  DrawRequest request = {};
  const Positives* positives = nullptr;
  SampleContents contents = {};
  Sample sample = {};
};

// The loss over negatives that each example draws for itself. These are too
// many to copy, so it is computed beside the rows. The stride is num_samples.
struct PerExampleLoss {
  DrawRequest request = {};
  Objective objective;
  Batch batch;
  LossParts parts;
};

// The softmax loss over all rows, of each unmasked example.
struct ExactLoss {
  Batch batch;
  absl::Span<float> losses;
};

// For an exact loss that trains. A key without a row reads as its initial
// value.
struct CopyRows {
  Keys keys;
  AllRows all = {};
};

// How one of a series of saves follows the one before. A mark is any number but
// 0, and names the table's state at a save.
struct Succession {
  int64_t mark = 0;
  // If the table descends from this state, only the changes are written, unless
  // they and `spent` bytes would outweigh the whole.
  int64_t since = 0;
  int64_t spent = 0;
  bool optimizer_state = true;
  // Whether later saves may be asked for as changes to this one.
  bool remember = true;
};

// Writes the state between two steps. Nobody waits for it.
struct Save {
  ClientState client;
  ByteSink sink;
  Succession succession = {};
  // Called once. A local table holds its writers off meanwhile, at the instant
  // that it saves. A remote one is about to ask its server.
  std::function<void()> at_instant = [] {};
};

// Replaces the rows, the seed and the draws. The optimizer's state, step and
// learning rate are the saved ones with `optimizer_state`, else a new table's.
struct Restore {
  struct Link {
    std::string name;
    uint64_t size;
  };

  const ByteSource& source;
  bool optimizer_state;
  // If there are any, `source` is these saves of a series, one after the other:
  // a whole table and its changes, or just changes to the table as it
  // is. That is a FailedPrecondition if the table is otherwise.
  std::vector<Link> links = {};
  // With links, a local table calls these once it has read them, and then once
  // it holds its readers off. If the second fails, it stays as it is.
  std::function<void()> when_read = [] {};
  std::function<void()> at_instant = [] {};
};

using Read = std::variant<Describe*, Lookup*, Pool*, BagDots*, Counts*, Slots*,
                          Export*, Search*, Score*, MostCommon*, BuildIndex*,
                          ListTags*, LastSeen*, Weigh*, DrawSample*,
                          PerExampleLoss*, ExactLoss*, CopyRows*, Save*>;
using Write =
    std::variant<Tag*, Untag*, Add*, Remove*, Assign*, Apply*, SetLearningRate*,
                 SetClock*, Prune*, ScaleCounts*, Restore*>;

template <class... A, class... B>
std::variant<A..., B...> Join(std::variant<A...>, std::variant<B...>);
using Any = decltype(Join(Read(), Write()));

template <class Call>
inline constexpr bool kWrites = std::is_constructible_v<Write, Call*>;

}  // namespace carls::calls
