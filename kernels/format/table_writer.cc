#include "kernels/format/table_writer.h"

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
    absl::StrAppend(&bytes, BytesOf(&sizes), name, BytesIn(own));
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

// Copies each block first, so that no writer waits for the sink.
void WriteBlocks(const SaveContents& contents, Instant& rows,
                 RecordWriter& writer) {
  constexpr size_t kAhead = 8;
  const size_t total = contents.header.rows;
  const size_t widths[] = {rows.bytes(RowStorage::kValues),
                           rows.bytes(RowStorage::kState)};
  const size_t row_bytes =
      sizeof(int64_t) + 2 * sizeof(uint32_t) + widths[0] + widths[1];
  const size_t most = std::min(total, CeilDiv(kBlockBytes, row_bytes));
  const Buffer<char> parts[] = {Buffer<char>(most * widths[0]),
                                Buffer<char>(most * widths[1])};
  std::vector<int64_t> counts;
  std::vector<uint32_t> times;
  const auto copy_from = [&](size_t first) {
    counts.clear();
    times.clear();
    std::vector<Key> keys;
    const Instant::Reader reader(
        rows,
        contents.header.base
            ? absl::MakeConstSpan(contents.places)
                  .first(total)
                  .subspan(first, most)
            : absl::Span<const RowId>(rows.Stretch(first, most)),
        Access::kScan);
    for (size_t i = first, bytes = 0; i < total && bytes < kBlockBytes; ++i) {
      if (contents.header.base && i + kAhead < total) {
        rows.PrefetchRecord(contents.places[i + kAhead]);
        reader.Prefetch(contents.places[i + kAhead]);
      }
      const RowId row = PlaceOf(contents, i);
      for (const auto part : {RowStorage::kValues, RowStorage::kState}) {
        std::copy_n(reader.Stored(row, part), widths[part],
                    parts[part].data() + keys.size() * widths[part]);
      }
      counts.push_back(SavedCount(rows.count(row)));
      times.push_back(rows.last_seen(row));
      bytes += row_bytes + keys.emplace_back(rows.key(row)).size();
    }
    JoinedKeys joined(keys);
    rows.ForgetBefore(PlaceOf(contents, first + keys.size() - 1));
    return joined;
  };
  for (size_t done = 0; done < total; done += counts.size()) {
    const JoinedKeys keys = copy_from(done);
    writer.Write({BytesIn(counts), BytesIn(times), BytesIn(keys.lengths),
                  BytesIn(keys.bytes)});
    for (int part : {0, 1})
      writer.Write({BytesOf(parts[part].data(), counts.size() * widths[part])});
  }
}

}  // namespace

void WriteTable(SaveContents contents, Instant& rows, ByteSink sink,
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
  WriteHeader(header, writer);
  WriteBlocks(contents, rows, writer);
  for (absl::string_view section :
       {BytesIn(order), BytesIn(sketch), BytesIn(tags), BytesIn(whole),
        BytesIn(notes)})
    writer.WriteSection(section);
}

}  // namespace carls
