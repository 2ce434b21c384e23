#include "kernels/server/handlers.h"

#include <cmath>

#include "kernels/base/random.h"
#include "tests/cpp/server_fixture.h"

namespace carls::test {
namespace {

template <class T>
absl::Cord Packed(std::initializer_list<T> values) {
  return CopyOf(std::vector<T>(values));
}

// A list of keys of one letter each, whose starts say that it has `end`.
pb::Keys Letters(const std::string& letters, int64_t end) {
  pb::Keys keys;
  keys.data.bytes = letters;
  keys.lengths.bytes = CopyOf(std::vector<uint32_t>(letters.size(), 1));
  keys.starts.bytes = Packed<int64_t>({0, end});
  return keys;
}

// Sends what our client would not, as a client in another language may.
class HandlersTest : public ServerFixture {
 protected:
  HandlersTest() {
    options_.data_dir = "";
    Start();
    Must(table_.emplace("t", CounterConfig(2)).Assign({"a", "b", "c"}, 1));
    lookup_.keys = assign_.keys = apply_.keys = draw_.positives =
        loss_.positives = Letters("a", 1);
    search_.exclude = Letters("a", 1);
    assign_.values.bytes = search_.queries.bytes = apply_.vectors.bytes =
        loss_.inputs.bytes = Packed<float>({1, 2});
    search_.k = 2;
    apply_.count = apply_.counted = true;
    apply_.key_terms.bytes = apply_.reference_terms.bytes =
        Packed<Term>({{0, 1}});
    apply_.references.bytes = std::string(16, 0);
    draw_.draw.sampler.sampler = pb::NegativeSamplerConfig::UNIFORM;
    draw_.draw.num_samples = 3;
    loss_.draw = draw_.draw;
    draw_.with_keys = true;
  }

  template <class Request>
  absl::Status Send(absl::string_view method, const Request& request,
                    absl::string_view user_agent = "") {
    const std::string bytes(Serialize(request));
    return network_.Deliver(method, {bytes}, user_agent).status;
  }

  // `request` is taken, but not once `spoil` has changed it.
  template <class Request, class Spoil>
  void ExpectRefusal(absl::string_view method, Request request,
                     const std::string& text, Spoil spoil) {
    EXPECT_EQ(Send(method, request), absl::OkStatus()) << text;
    spoil(request);
    const std::string before = table_->Saved();
    EXPECT_THAT(Send(method, request).ToString(), testing::HasSubstr(text));
    EXPECT_EQ(table_->Saved(), before) << text;
  }

  std::optional<RemoteCounter> table_;
  pb::LookupRequest lookup_ = {{"t"}};
  pb::AssignRequest assign_ = {{"t"}};
  pb::SearchRequest search_ = {{"t"}};
  pb::ApplyRequest apply_ = {{"t"}};
  pb::DrawRequest draw_ = {{"t"}};
  pb::LossRequest loss_ = {{"t"}};
};

TEST_F(HandlersTest, AMalformedLookupOrAssignmentIsRefused) {
  ExpectRefusal("Lookup", lookup_, "data has 5 bytes", [](auto& r) {
    r.keys.data.bytes = "short";
    r.keys.lengths.bytes = Packed<int32_t>({-1});
  });
  ExpectRefusal("Lookup", lookup_, "lengths has 3 bytes",
                [](auto& r) { r.keys.lengths.bytes = "123"; });
  ExpectRefusal("Assign", assign_, "values has 4 bytes, but must have 8",
                [](auto& r) { r.values.bytes = Packed<float>({1}); });
  ExpectRefusal("Assign", assign_, "values holds nan",
                [](auto& r) { r.values.bytes = Packed<float>({1, NAN}); });
}

TEST_F(HandlersTest, AMalformedSearchIsRefused) {
  const auto expect = [&](const char* text, void spoil(pb::SearchRequest&)) {
    ExpectRefusal("Search", search_, text, spoil);
  };
  expect("k is -1", [](auto& r) { r.k = -1; });
  expect("lists in exclude is 1",
         [](auto& r) { r.queries.bytes = Packed<float>({1, 2, 3, 4}); });
  expect("The reply would have", [](auto& r) {
    r.queries.bytes = CopyOf(std::vector<float>(2000, 1));
    r.exclude.reset();
    r.k = 1 << 20;
  });
  expect("temperature is 0", [](auto& r) { r.temperature = 0; });
  expect("takes no allow", [](auto& r) {
    r.temperature = 1;
    r.allow = Letters("a", 1);
  });
}

TEST_F(HandlersTest, AMalformedStepIsRefused) {
  const auto expect = [&](const char* text, void spoil(pb::ApplyRequest&)) {
    ExpectRefusal("Apply", apply_, text, spoil);
  };
  expect("scale is nan", [](auto& r) { r.scale = NAN; });
  expect("lacks a request", [](auto& r) { r.count = 2; });
  expect("vector is 1",
         [](auto& r) { r.key_terms.bytes = Packed<Term>({{1, 1}}); });
  expect("vector is -3",
         [](auto& r) { r.reference_terms.bytes = Packed<Term>({{-3, 1}}); });
  expect("vector is -1",
         [](auto& r) { r.key_terms.bytes = Packed<Term>({{-1, 1}}); });
  expect("vector is -1",
         [](auto& r) { r.reference_terms.bytes = Packed<Term>({{-1, 1}}); });
  expect("not finite",
         [](auto& r) { r.key_terms.bytes = Packed<Term>({{0, INFINITY}}); });
  expect("padding key", [](auto& r) {
    r.keys = {};
    r.keys.lengths.bytes = Packed<uint32_t>({0});
  });
}

TEST_F(HandlersTest, AMalformedDrawOrLossIsRefused) {
  ExpectRefusal("DrawSample", draw_, "starts must rise",
                [](auto& r) { r.positives = Letters("a", 2); });
  ExpectRefusal("DrawSample", draw_, "4 distinct",
                [](auto& r) { r.positives = Letters("abcd", 4); });
  ExpectRefusal("DrawSample", draw_, "num_samples is",
                [](auto& r) { r.draw.num_samples = int64_t{1} << 40; });
  ExpectRefusal("PerExampleLoss", loss_, "shared",
                [](auto& r) { r.draw.sampler.shared = true; });
  ExpectRefusal("PerExampleLoss", loss_, "offset is inf",
                [](auto& r) { r.offset = INFINITY; });
  pb::LossRequest mined = loss_;
  mined.positives = Letters("ab", 2);
  mined.hard_counts.bytes = Packed<int32_t>({1});
  ExpectRefusal("PerExampleLoss", mined, "takes no hard_counts",
                [](auto& r) { r.sigmoid = true; });
  ExpectRefusal("ExactLoss", loss_, "inputs has 1 bytes",
                [](auto& r) { r.inputs.bytes = "?"; });
}

TEST_F(HandlersTest, NoiseLeavesTheTableFinite) {
  Random random(0);
  for (const auto& [method, good] :
       std::map<std::string, absl::Cord>{{"Lookup", Serialize(lookup_)},
                                         {"Assign", Serialize(assign_)},
                                         {"Search", Serialize(search_)},
                                         {"Apply", Serialize(apply_)},
                                         {"DrawSample", Serialize(draw_)},
                                         {"PerExampleLoss", Serialize(loss_)},
                                         {"ExactLoss", Serialize(loss_)}}) {
    for (int round = 0; round < 500; ++round) {
      std::string bytes(good);
      for (int i = 0; i < 2; ++i)  // Past the header.
        bytes[5 + random.Bits() % (bytes.size() - 5)] =
            "\x00\x01\x02\x7f\xff"[random.Bits() % 5];
      network_.Deliver(method, {bytes});
    }
  }
  // A restore refuses any value that is not finite.
  EXPECT_EQ(table_->Restore(table_->Saved()), absl::OkStatus());
}

TEST_F(HandlersTest, AClientOfAnotherProtocolIsRefusedWithBothNumbers) {
  for (const auto& [protocol, behind] : {std::pair(kProtocol - 1, "client"),
                                         std::pair(kProtocol + 1, "server")}) {
    const auto refusal = FailsWith(
        Code::kUnimplemented, absl::StrCat("server has protocol ", kProtocol,
                                           ".*client has protocol ", protocol,
                                           ".*Upgrade .* on the ", behind));
    pb::Header header = {"t"};
    header.protocol = protocol;
    EXPECT_THAT(Send("Open", pb::OpenRequest{header}), refusal);
    EXPECT_THAT(Send("Drop", pb::TableRequest{header}), refusal);
    EXPECT_THAT(Send("Describe", pb::TableRequest{header}), refusal);
  }
}

TEST_F(HandlersTest, OfClientsThatNameNoProtocolOnlyOurEarlierOnesAreRefused) {
  EXPECT_EQ(Send("Lookup", lookup_, "grpc-c++/1.7"), absl::OkStatus());
  lookup_.header.client = 7;
  EXPECT_EQ(Send("Lookup", lookup_, "grpc-go/1.7"), absl::OkStatus());
  EXPECT_THAT(Send("Lookup", lookup_, "grpc-c++/1.7 grpc-c/4"),
              FailsWith(Code::kUnimplemented, "client has protocol 1"));
}

class CatalogTest : public ServerFixture {
 protected:
  CatalogTest() { options_.data_dir = ""; }
};

TEST_F(CatalogTest, PastTheLimitNothingGrowsAndTheRestGoesOn) {
  options_.max_memory = 700'000;
  Start();
  RemoteCounter table("t", CounterConfig(100));
  Must(table.Add(NumberedKeys(1000)));
  const std::string before = table.Saved();
  const KeyNames more = NumberedKeys(2000);
  LocalCounter big(OptionsOf("t", CounterConfig(100)));
  Must(big.Add(more));
  KeyNames long_keys = NumberedKeys(5);
  for (std::string& key : long_keys) key.resize(60'000, 'k');
  const auto refusal =
      FailsWith(Code::kResourceExhausted, "--max-memory is 700000");
  for (const absl::Status& grown :
       {table.Add(more), table.Assign(more, 1), table.Add(long_keys),
        table.AddOne(more), table.Restore(big.Saved())})
    EXPECT_THAT(grown, refusal);
  absl::Status opened;
  for (const std::string& name : NumberedKeys(50)) opened.Update(TryOpen(name));
  EXPECT_THAT(opened, refusal);
  EXPECT_EQ(table.Saved(), before);

  Must(table.AddOne(NumberedKeys(1000)));
  Must(table.Remove(NumberedKeys(500)));
  Must(table.Add(NumberedKeys(1500, 1000)));
  EXPECT_EQ(table.Describe().rows, 1000);
  EXPECT_EQ(table.Describe().step, 1);
}

TEST_F(CatalogTest, ADropFreesTheNameAndTheMemory) {
  options_.max_memory = 1'500'000;
  Start();
  for (int round = 0; round < 3; ++round) {
    RemoteCounter table("t", CounterConfig(128));
    Must(table.Add(NumberedKeys(2000)));
    Must(Drop("t"));
    EXPECT_THAT(table.Add({"a"}),
                FailsWith(Code::kFailedPrecondition, "it was dropped"));
  }
  EXPECT_THAT(Drop("t"),
              FailsWith(Code::kNotFound, "no table \"t\". It has none"));
}

TEST_F(CatalogTest, AfterARestartWithoutDataNoOldClientGoesOn) {
  Start();
  RemoteCounter table;
  Must(table.AddOne());
  StartFrom({});
  for (int round = 0; round < 2; ++round) {
    for (const absl::Status& status :
         {table.TryRead(), table.Add({"a"}), table.AddOne()})
      EXPECT_THAT(status, FailsWith(Code::kFailedPrecondition,
                                    "127.0.0.1:1.*lost table \"t\""));
    // Nor does a new table of that name help.
    EXPECT_EQ(RemoteCounter().Describe().rows, 0);
  }
}

TEST(Receipts, RememberTheLatest65536Clients) {
  constexpr int64_t kClients = 200'000;
  Receipts receipts;
  for (int64_t client = 1; client <= kClients; ++client) {
    receipts.Open(client);
    receipts.Set(client, {7});
  }
  EXPECT_LE(receipts.List().size(), 2u << 16);
  for (int64_t client = kClients - 65'535; client <= kClients; ++client)
    ASSERT_EQ(receipts.Open(client).sequence, 7);
  EXPECT_FALSE(receipts.TakeLoss(1, 7)) << "It was forgotten, and not lost.";
}

}  // namespace
}  // namespace carls::test
