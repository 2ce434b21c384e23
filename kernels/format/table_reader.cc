#include "kernels/format/table_reader.h"

#include "absl/strings/escaping.h"
#include "kernels/format/saved_tables.h"
#include "kernels/format/spill.h"

namespace carls {
namespace {

// Consecutive rows.
struct Block {
  size_t begin;
  size_t end;
  Record keys;
  Record values;
  Record state;
};

using TakeKeys =
    absl::FunctionRef<void(Keys keys, absl::Span<const int64_t> counts,
                           absl::Span<const uint32_t> times)>;
using TakeBlock = absl::FunctionRef<void(const Block&)>;

template <class T>
bool TakeArray(absl::string_view& bytes, std::vector<T>& array) {
  const size_t size = array.size() * sizeof(T);
  if (bytes.size() < size) return false;
  bytes.copy(reinterpret_cast<char*>(array.data()), size);
  bytes.remove_prefix(size);
  return true;
}

template <class T>
std::vector<T> ArrayIn(absl::string_view bytes) {
  std::vector<T> array(bytes.size() / sizeof(T));
  TakeArray(bytes, array);
  return array;
}

void ReadKeys(const ByteSource& source, const FileHeader& header,
              const Block& block, TakeKeys take) {
  const std::string record = block.keys.Read();
  absl::string_view bytes = record;
  const size_t count = block.end - block.begin;
  std::vector<int64_t> counts(count);
  std::vector<uint32_t> times(count, header.progress.Now()), lengths(count);
  std::vector<Key> keys;
  if (!TakeArray(bytes, counts) ||
      (header.version >= 4 && !TakeArray(bytes, times)) ||
      !TakeArray(bytes, lengths) ||
      !SplitKeys(bytes, lengths, header.key_type, keys) ||
      std::any_of(counts.begin(), counts.end(),
                  [](int64_t n) { return n < 0 || n > kLargestCount; }))
    source.Reject("a block of its keys is impossible");
  // Files before version 6 have no chain, and only this may show a seam.
  if (header.progress.clock &&
      *std::max_element(times.begin(), times.end()) > *header.progress.clock)
    source.Reject("it holds rows of a later save than its start");
  take(keys, counts, times);
}

// The sections after the rows.
struct Body {
  std::string order;
  std::string sketch;
  std::string tags;
  std::string places;
  std::string notes;
};

// One thread passes all blocks to `in_order`, while the others start to `take`.
void ForBlocks(absl::Span<const Block> blocks, const Threads& threads,
               TakeBlock in_order, TakeBlock take) {
  // Neighbours share huge pages, which two threads would wait on each other
  // for.
  constexpr size_t kRun = 8;
  const auto pass = [&](absl::Span<const Block> run, TakeBlock to) {
    for (const Block& block : run) {
      threads.ThrowIfCancelled();
      to(block);
    }
  };
  const auto work = [&](size_t task) {
    task == 0 ? pass(blocks, in_order)
              : pass(blocks.subspan((task - 1) * kRun, kRun), take);
  };
  const Threads one_thread;
  Raise((blocks.size() > 1 ? threads : one_thread)
            .TryEach(1 + CeilDiv(blocks.size(), kRun), 1, work));
}

// Walks to the end of the file, and hands on the keys in order, and the blocks.
// Those come from many threads, unless the source is sequential, and only with
// `keys_first` do they wait for their keys.
Body ReadBody(const ByteSource& source, const FileHeader& header,
              bool keys_first, TakeKeys take, TakeBlock take_block,
              const Threads& threads) {
  keys_first |= source.IsSequential();
  uint64_t offset = header.end;
  Body body;
  std::vector<Block> blocks;
  for (size_t begin = 0; begin < static_cast<size_t>(header.rows);
       begin = blocks.back().end) {
    threads.ThrowIfCancelled();
    const Record keys = Record::Next(source, offset);
    const Record values = Record::Next(source, offset);
    const Record state = Record::Next(source, offset);
    const size_t row_bytes = header.ValueBytes();
    const size_t count = values.length() / row_bytes;
    if (count == 0 || count > header.rows - begin ||
        values.length() != count * row_bytes ||
        state.length() != count * header.state_floats() * sizeof(float)) {
      source.Reject("the block at row ", begin, " has the wrong size");
    }
    blocks.push_back({begin, begin + count, keys, values, state});
    if (keys_first) ReadKeys(source, header, blocks.back(), take);
    if (source.IsSequential()) take_block(blocks.back());
  }
  const std::pair<std::string*, uint64_t> sections[] = {
      {&body.order, header.order_bytes},
      {&body.sketch, header.sketch_bytes},
      {&body.tags, header.tag_bytes},
      {&body.places, header.base ? header.rows * sizeof(RowId) : 0},
      {&body.notes, (header.numbered_rows() - header.rows) * sizeof(NotedRow)}};
  for (const auto& [bytes, size] : sections)
    *bytes = ReadSection(source, offset, size);
  if (offset != source.size())
    source.Reject(source.size() - offset, " bytes follow its end");
  const auto take_keys = [&](const Block& block) {
    if (!keys_first) ReadKeys(source, header, block, take);
  };
  if (!source.IsSequential()) ForBlocks(blocks, threads, take_keys, take_block);
  return body;
}

// Returns the largest magnitude read. Of each row of `width` numbers, the last
// `squares` cannot be negative.
double ReadNumbers(const ByteSource& source, const Record& record,
                   ValueType type, const std::vector<absl::Span<char>>& pieces,
                   size_t width, size_t squares, size_t of_bias) {
  record.ReadInto(pieces);
  double largest = 0;
  for (absl::Span<char> piece : pieces) {
    const size_t count = piece.size() / SizeOf(type);
    const auto* floats = reinterpret_cast<const float*>(piece.data());
    const float magnitude = simd::StoredMaxAbs(type, piece.data(), count);
    size_t negative = 0;
    for (size_t end = width; squares > 0 && end <= count; end += width)
      negative +=
          (floats[end - 1] < 0) +
          std::count_if(floats + end - of_bias - squares,
                        floats + end - of_bias, [](float x) { return x < 0; });
    if (!std::isfinite(magnitude) || negative > 0)
      source.Reject("it holds a value that no table can");
    largest = std::max<double>(largest, magnitude);
  }
  return largest;
}

// Adds what belongs to a shard of one saved table to `loaded`.
class Loader {
 public:
  Loader(const SavedTables::Saved& saved, const TableOptions& options,
         LoadedTable& loaded)
      : source_(*saved.source),
        header_(saved.header),
        options_(options),
        loaded_(loaded),
        rows_(*loaded.rows),
        first_(rows_.size()) {}

  // Returns the new rows, least recently used first, if the table has an order.
  std::vector<RowId> Load(size_t shard, bool optimizer_state,
                          const Threads& threads) {
    // A clock that is the step starts anew with the optimizer.
    const bool keeps_times = optimizer_state || header_.progress.clock;
    const auto append = [&](Keys keys, auto counts, auto times) {
      Append(keys, counts, keeps_times ? times : times.first(0));
    };
    absl::Mutex mutex;
    const auto fill = [&](const Block& block) {
      if (spill_ && spill_->is_prepared()) return;
      const Magnitudes found = Fill(block, optimizer_state);
      absl::MutexLock lock(mutex);
      loaded_.magnitudes.Cover(found);
    };
    if (IsWhole()) {
      CheckRange("The number of rows", first_ + header_.rows, 0, kMaxRows);
      rows_.MakeRoomFor(first_ + header_.rows);
    }
    // A shard learns from the keys where its rows go.
    if (Pager* pager = rows_.storage().pager())
      spill_.emplace(*pager, source_, header_, options_, shard);
    const Body body = ReadBody(source_, header_, !IsWhole(), append, fill,
                               spill_ && spill_->is_ordered()
                                   ? Threads().With(threads.cancellation())
                                   : threads);
    if (spill_) spill_->Finish(first_);
    if (options_.min_count > 1 &&
        !rows_.sketch().Unpack(body.sketch,
                               Sketch::LinesOf(header_.sketch_size),
                               loaded_.sketch_lines))
      source_.Reject("its counts of keys without rows are impossible");
    CheckGrowth(body.tags.size() / sizeof(RowId) * TagIndex::kLinkBytes,
                "Loading the tags");
    if (!AddTags(body.tags)) source_.Reject("its tags are impossible");
    loaded_.places = ArrayIn<RowId>(body.places);
    loaded_.notes = ArrayIn<NotedRow>(body.notes);
    for (NotedRow& noted : loaded_.notes) {
      if (noted.count < 0 || noted.count > kLargestCount ||
          noted.last_seen > header_.progress.clock.value_or(UINT32_MAX))
        source_.Reject("its counts or dates are impossible");
      if (!keeps_times) noted.last_seen = 0;
    }
    return Order(body.order);
  }

 private:
  bool IsWhole() const { return options_.shard.count == 1; }
  bool IsNumbered(RowId row) const {
    return row >= 0 && row < header_.numbered_rows();
  }
  RowId RowOf(size_t saved_row) const {
    if (IsWhole()) return first_ + saved_row;
    return saved_row < places_.size() ? places_[saved_row] : kNoRow;
  }

  // Where Fill puts a row. Those for the disk first go to a block's own
  // storage.
  RowId PlaceOf(const Block& block, size_t saved_row) const {
    return spill_ ? saved_row - block.begin : RowOf(saved_row);
  }

  void Append(Keys keys, absl::Span<const int64_t> counts,
              absl::Span<const uint32_t> times) {
    const Key padding = options_.padding_key;
    if (std::find(keys.begin(), keys.end(), padding) != keys.end()) {
      Refuse(source_.name(), " has a row for the key ",
             options_.key_type == KeyType::kInt64
                 ? absl::StrCat(Int64Value(padding))
                 : absl::StrCat("\"", absl::CHexEscape(padding), "\""),
             ", which is the padding key of table \"", options_.name, "\".");
    }
    int64_t expected = rows_.size() + keys.size();
    std::vector<Key> own;
    if (!IsWhole()) {
      for (Key key : keys) {
        const bool holds = options_.shard.Holds(Fingerprint(key));
        own.push_back(holds ? key : padding);
        expected -= !holds;
      }
      keys = own;
    }
    CheckRange("The number of rows", expected, 0, kMaxRows);
    std::vector<RowId> added(keys.size(), kNoRow);
    rows_.AppendMissing(keys, padding, added.data());
    if (rows_.size() != expected) source_.Reject("it holds a key twice");
    for (size_t i = 0; i < added.size(); ++i) {
      if (added[i] == kNoRow) continue;
      rows_.set_count(added[i], counts[i]);
      rows_.set_last_seen(added[i], times.empty() ? 0 : times[i]);
    }
    if (!IsWhole()) places_.insert(places_.end(), added.begin(), added.end());
  }

  // False if the bytes are impossible.
  bool AddTags(absl::string_view bytes) {
    for (uint32_t length, count; !bytes.empty();) {
      if (!Take(bytes, length) || !Take(bytes, count) || length == 0 ||
          length > std::min<size_t>(kMaxKeyBytes, bytes.size()))
        return false;
      const Key name = bytes.substr(0, length);
      bytes.remove_prefix(length);
      for (RowId row; count-- > 0;) {
        if (!Take(bytes, row) || !IsNumbered(row)) return false;
        if (RowOf(row) != kNoRow) rows_.tags().Add(RowOf(row), name);
      }
    }
    return true;
  }

  // Reads one part of a block's rows, as ReadNumbers does.
  double Read(const Block& block, RowStorage& storage, RowStorage::Part part,
              size_t squares) const {
    const bool values = part == RowStorage::kValues;
    const Record& record = values ? block.values : block.state;
    const ValueType saved = values ? header_.value_type : ValueType::kFloat32;
    const size_t width = storage.width(part);
    const size_t of_bias = options_.bias * options_.optimizer.StateFloats(1);
    if (IsWhole() && saved == storage.type(part))
      return ReadNumbers(source_, record, saved,
                         storage.MutableBytes(part, PlaceOf(block, block.begin),
                                              PlaceOf(block, block.end)),
                         width, squares, of_bias);
    const Buffer<char> all(record.length());
    const double largest = ReadNumbers(source_, record, saved, {all.span()},
                                       width, squares, of_bias);
    CheckHeld(absl::StrCat(source_.name(), " has the value"), largest,
              storage.type(part));
    const Buffer<float> row(width);
    for (size_t i = block.begin; i < block.end && width > 0; ++i) {
      if (RowOf(i) == kNoRow) continue;
      simd::Widen(saved, &all[(i - block.begin) * width * SizeOf(saved)], width,
                  row.data());
      storage.Write(part, PlaceOf(block, i), row.span());
    }
    return largest;
  }

  Magnitudes Fill(const Block& block, bool optimizer_state) {
    const Optimizer& optimizer = options_.optimizer;
    RowStorage own = rows_.storage().Like();
    if (spill_) own.Reserve(block.end - block.begin);
    RowStorage& storage = spill_ ? own : rows_.storage();
    Magnitudes found;
    found.values = Read(block, storage, RowStorage::kValues, 0);
    if (optimizer_state) {
      found.state = Read(block, storage, RowStorage::kState,
                         optimizer.SquareFloats(rows_.dim()));
    }
    for (size_t i = block.begin; rows_.state_floats() > 0 && i < block.end;
         ++i) {
      if (RowOf(i) == kNoRow) continue;
      optimizer_state
          ? found.Cover({0, 0, storage.Ratio(PlaceOf(block, i), optimizer)})
          : storage.ResetState(PlaceOf(block, i), optimizer);
    }
    if (spill_)
      spill_->Write(own, block.end - block.begin,
                    [&](size_t i) { return RowOf(block.begin + i); });
    // Unused, but damage is damage.
    if (!optimizer_state && !options_.skips_saved_state) block.state.Read();
    return found;
  }

  std::vector<RowId> Order(absl::string_view bytes) const {
    std::vector<RowId> order = ArrayIn<RowId>(bytes);
    for (RowId& row : order) {
      if (!IsNumbered(row))
        source_.Reject("the order of its rows' use is impossible");
      row = RowOf(row);
    }
    order.erase(std::remove(order.begin(), order.end(), kNoRow), order.end());
    return order;
  }

  const ByteSource& source_;
  const FileHeader& header_;
  const TableOptions& options_;
  LoadedTable& loaded_;
  Rows& rows_;
  const RowId first_;
  // Unless IsWhole, each saved row's place or kNoRow.
  std::vector<RowId> places_;
  std::optional<Spill> spill_;
};

// Shards keep no common clock, so rows count as equally old if they are equally
// far along their own shard's order.
std::vector<RowId> MergeInTurns(const std::vector<std::vector<RowId>>& orders) {
  constexpr size_t kTurns = 1 << 16;
  std::vector<RowId> merged;
  for (size_t turn = 0; turn < kTurns; ++turn) {
    for (const std::vector<RowId>& order : orders)
      merged.insert(merged.end(), order.begin() + order.size() * turn / kTurns,
                    order.begin() + order.size() * (turn + 1) / kTurns);
  }
  return merged;
}

// Stands in for the order of use, where a save has none.
std::vector<RowId> OrderByCount(const Rows& rows) {
  std::vector<std::pair<int64_t, RowId>> counted(rows.size());
  for (RowId row = 0; row < rows.size(); ++row)
    counted[row] = {rows.count(row), row};
  std::sort(counted.begin(), counted.end());
  std::vector<RowId> order;
  for (const auto& [count, row] : counted) order.push_back(row);
  return order;
}

}  // namespace

void FailNotAtBase(const ByteSource& source) {
  Fail(Code::kFailedPrecondition, source.name(),
       " holds only the changes to an earlier version of a table. "
       "Restore it through its carls.Archive.");
}

FileHeader InspectTable(const ByteSource& source, bool verify,
                        const Threads& threads) {
  const SavedTables tables = SavedTables::Open(source);
  if (!verify) return tables.header;
  const auto skip = [](Keys, auto, auto) {};
  const auto check = [](const Block& block) {
    block.values.Read();
    block.state.Read();
  };
  for (const SavedTables::Saved& saved : tables.all)
    ReadBody(*saved.source, saved.header, false, skip, check, threads);
  return tables.header;
}

void CheckMark(const ByteSource& source, int64_t mark, bool verify,
               const Threads& threads) {
  if (InspectTable(source, verify, threads).mark != mark)
    source.Reject("it is of another version");
}

LoadedTable ReadTable(const ByteSource& source, const TableOptions& options,
                      bool optimizer_state, const Threads& threads) {
  const SavedTables tables = SavedTables::Open(source, options.shard);
  const FileHeader& header = tables.header;
  CheckFit(source, header, options, optimizer_state);
  LoadedTable loaded = {header.progress, std::make_shared<Rows>(options),
                        InitialMagnitudes(options)};
  if (options.disk) {
    // Changes are not refused: they take the place of rows that the table has.
    loaded.claim =
        std::make_shared<Budget::Share>(options.disk->budget(), !header.base);
    loaded.claim->Resize(loaded.rows->bytes(tables.own_rows));
    options.disk->Settle();
  } else {
    CheckGrowth(Rows::BytesFor(tables.own_rows, options.RowBytes()),
                absl::StrCat("Loading ", source.name()));
  }
  std::vector<std::vector<RowId>> orders;
  for (const SavedTables::Saved& saved : tables.all) {
    orders.push_back(Loader(saved, options, loaded)
                         .Load(orders.size(), optimizer_state, threads));
  }
  loaded.sketch_is_folded = header.sketch_size > options.sketch_bytes;
  loaded.mark = header.mark;
  if ((loaded.base = header.base)) {
    loaded.order = std::move(orders[0]);
  } else if (options.max_size) {
    loaded.order =
        tables.has_order ? MergeInTurns(orders) : OrderByCount(*loaded.rows);
  }
  return loaded;
}

}  // namespace carls
