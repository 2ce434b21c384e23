#include "kernels/format/table_reader.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/format/sources.h"
#include "kernels/format/table_writer.h"
#include "kernels/rows/row_storage.h"

namespace carls {

namespace {

// As an object store's file, which counts what is fetched of it.
class CountedSource final : public ByteSource {
 public:
  CountedSource(const std::string& bytes, size_t& fetched)
      : ByteSource("the save", bytes.size()),
        bytes_(bytes),
        fetched_(fetched) {}

  void Read(uint64_t offset, absl::Span<char> out) const override {
    fetched_ += bytes_.copy(out.data(), out.size(), offset);
  }

 private:
  const std::string& bytes_;
  size_t& fetched_;
};

class TableReaderTest : public testing::Test {
 protected:
  void Save(int64_t dim, int64_t count) {
    options_.dim = dim;
    options_.key_type = KeyType::kInt64;
    const auto shared = std::make_shared<Rows>(options_);
    Rows& rows = *shared;
    for (int64_t key = 0; key < count; ++key) {
      RowId row = kNoRow;
      rows.AppendMissing({Int64Key(key)}, "", &row);
      rows.storage().Write(RowStorage::kValues, row,
                           std::vector<float>(dim, key));
    }
    const auto sink = [&](absl::string_view more) { bytes_ += more; };
    absl::Mutex mutex;
    Instant now(shared, mutex);
    const FileHeader header = {
        count, dim, KeyType::kInt64, Optimizer::Rule::kSgd, {0, 0, 0, 0, 1},
        "",    ""};
    WriteTable({header}, now, sink, {});
  }

  LoadedTable Load() {
    return ReadTable(
        *InPages(std::make_unique<CountedSource>(bytes_, fetched_)), options_,
        true, {});
  }

  TableOptions options_;
  std::string bytes_;
  size_t fetched_ = 0;
};

TEST_F(TableReaderTest, FetchesEachByteOfAnObjectStoreOnce) {
  Save(256, 100'000);
  const LoadedTable loaded = Load();
  std::vector<float> last(256);
  loaded.rows->storage().Read(99'999, last.data());
  EXPECT_THAT(last, testing::Each(99'999));
  EXPECT_EQ(fetched_, bytes_.size());
}

TEST_F(TableReaderTest, EveryChangedByteIsDamage) {
  Save(2, 3);
  Load();
  for (char& byte : bytes_) {
    byte ^= 1;
    EXPECT_TRUE(absl::IsDataLoss(StatusOf([&] { Load(); })))
        << &byte - bytes_.data();
    byte ^= 1;
  }
}

}  // namespace

}  // namespace carls
