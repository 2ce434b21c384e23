#include "kernels/format/table_writer.h"

#include "kernels/base/status.h"

namespace carls {
namespace {

// About a block's size: it is checked while it is still in cache.
constexpr size_t kBlockBytes = 2 << 20;

// The table's number for the i-th row of a save.
RowId PlaceOf(const SaveContents& contents, size_t i) {
  return contents.header.base ? contents.places[i] : i;
}

// Equal tags give equal bytes, whatever their history. None give none.
std::string PackTags(const SaveContents& contents, const Instant& rows) {
  absl::flat_hash_map<std::string, std::vector<RowId>> tagged;
  rows.ForTags(
      contents.has_tags ? contents.header.numbered_rows() : 0,
      [&](size_t i) { return PlaceOf(contents, i); },
      [&](size_t i, Keys tags) {
        for (Key tag : tags) tagged[tag].push_back(i);
      });
  std::vector<Key> names;
  for (const auto& [name, own] : tagged) names.push_back(name);
  std::sort(names.begin(), names.end());
  std::string bytes;
  for (Key name : names) {
    const std::vector<RowId>& own = tagged.at(name);
    const uint32_t sizes[] = {static_cast<uint32_t>(name.size()),
                              static_cast<uint32_t>(own.size())};
    absl::StrAppend(&bytes, BytesOf(&sizes), name,
                    BytesOf(own.data(), own.size()));
  }
  return bytes;
}

std::vector<NotedRow> NotesOf(absl::Span<const RowId> list,
                              const Instant& rows) {
  constexpr size_t kAtOnce = 1 << 16;
  std::vector<NotedRow> notes;
  notes.reserve(list.size());
  while (notes.size() < list.size()) {
    const Instant::Reader reader(rows);
    for (RowId row : list.subspan(notes.size(), kAtOnce))
      notes.push_back({row, rows.last_seen(row), SavedCount(rows.count(row))});
  }
  return notes;
}

// A copy of some rows, so that no writer waits for the sink.
class BlockCopy {
 public:
  BlockCopy(const Instant& rows, size_t total)
      : widths_{rows.bytes(RowStorage::kValues),
                rows.bytes(RowStorage::kState)},
        row_bytes_(sizeof(int64_t) + 2 * sizeof(uint32_t) + widths_[0] +
                   widths_[1]) {
    const size_t most = std::min(total, CeilDiv(kBlockBytes, row_bytes_));
    for (int part : {0, 1}) parts_[part] = Buffer<char>(most * widths_[part]);
  }

  size_t size() const { return counts_.size(); }

  // Takes the save's rows from the `first` on, until it is full.
  void Fill(const SaveContents& contents, Instant& rows, size_t first) {
    constexpr size_t kAhead = 8;
    const size_t total = contents.header.rows;
    counts_.clear();
    times_.clear();
    std::vector<Key> keys;
    const Instant::Reader reader(rows);
    for (size_t i = first, bytes = 0; i < total && bytes < kBlockBytes; ++i) {
      if (contents.header.base && i + kAhead < total) {
        rows.PrefetchRecord(contents.places[i + kAhead]);
        reader.Prefetch(contents.places[i + kAhead]);
      }
      const RowId row = PlaceOf(contents, i);
      for (const auto part : {RowStorage::kValues, RowStorage::kState}) {
        std::copy_n(reader.Stored(row, part), widths_[part],
                    parts_[part].data() + size() * widths_[part]);
      }
      counts_.push_back(SavedCount(rows.count(row)));
      times_.push_back(rows.last_seen(row));
      bytes += row_bytes_ + keys.emplace_back(rows.key(row)).size();
    }
    keys_.emplace(keys);
    rows.ForgetBefore(PlaceOf(contents, first + size() - 1));
  }

  absl::Status Write(RecordWriter& writer) const {
    const auto& [lengths, joined] = *keys_;
    CARLS_RETURN_IF_ERROR(writer.Write(
        {BytesOf(counts_.data(), size()), BytesOf(times_.data(), size()),
         BytesOf(lengths.data(), size()),
         BytesOf(joined.data(), joined.size())}));
    for (int part : {0, 1})
      CARLS_RETURN_IF_ERROR(
          writer.Write({BytesOf(parts_[part].data(), size() * widths_[part])}));
    return absl::OkStatus();
  }

 private:
  const size_t widths_[2];  // In bytes.
  const size_t row_bytes_;
  std::vector<int64_t> counts_;
  std::vector<uint32_t> times_;
  std::optional<JoinedKeys> keys_;
  Buffer<char> parts_[2];
};

}  // namespace

absl::Status WriteTable(SaveContents contents, Instant& rows, ByteSink sink,
                        const Threads& threads) {
  auto& [header, places, order, sketch, has_tags] = contents;
  const auto whole = absl::MakeSpan(places).subspan(0, header.rows);
  const auto noted = absl::MakeSpan(places).subspan(whole.size());
  // A save numbers its own rows.
  for (size_t i = 0; header.base && i < order.size(); ++i) {
    const RowId* own = std::lower_bound(whole.begin(), whole.end(), order[i]);
    if (own == whole.end() || *own != order[i])
      own = std::lower_bound(noted.begin(), noted.end(), order[i]);
    order[i] = own - places.data();
  }
  const std::vector<NotedRow> notes = NotesOf(noted, rows);
  const std::string tags = PackTags(contents, rows);
  header.order_bytes = order.size() * sizeof(RowId);
  header.sketch_bytes = sketch.size();
  header.tag_bytes = tags.size();
  RecordWriter writer(sink, threads);
  CARLS_RETURN_IF_ERROR(WriteHeader(header, writer));
  BlockCopy block(rows, header.rows);
  for (int64_t done = 0; done < header.rows; done += block.size()) {
    block.Fill(contents, rows, done);
    CARLS_RETURN_IF_ERROR(block.Write(writer));
  }
  for (absl::string_view section : std::initializer_list<absl::string_view>{
           BytesOf(order.data(), order.size()), sketch, tags,
           BytesOf(whole.data(), whole.size()),
           BytesOf(notes.data(), notes.size())})
    CARLS_RETURN_IF_ERROR(writer.WriteSection(section));
  return absl::OkStatus();
}

}  // namespace carls
