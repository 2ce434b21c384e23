#include "kernels/service/messages.h"

#include <numeric>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/config/proto.h"
#include "kernels/model/keys.h"
#include "kernels/model/search_request.h"

namespace carls {

namespace {

class WireTest : public testing::Test {
 protected:
  WireTest() { options_.dim = 2; }

  template <class Message>
  static Message Send(const Message& message) {
    return Parse<Message>(Serialize(message));
  }

  TableOptions options_;
  Wire client_{Codec::Mode::kWrite, options_};
  Wire server_{Codec::Mode::kRead, options_};
};

TEST_F(WireTest, OneDescriptionCarriesACallThereAndItsResultsBack) {
  const Key keys[] = {"tea", ""};
  float values[4] = {};
  calls::Lookup asked = {keys, Unknown::kInitialValue, values}, served = {};
  pb::LookupRequest request;
  client_.Carry(asked, request);
  server_.Carry(served, request = Send(request));
  EXPECT_THAT(served.keys, testing::ElementsAre("tea", ""));
  EXPECT_EQ(served.unknown, Unknown::kInitialValue);

  pb::Rows reply;
  server_.mode = Codec::Mode::kReserve;
  server_.Carry(served, reply);
  std::iota(served.values.begin(), served.values.end(), 1);
  server_.mode = Codec::Mode::kWrite;
  server_.last_removal = 9;
  server_.Carry(served, reply);
  client_.mode = Codec::Mode::kRead;
  client_.Carry(asked, reply = Send(reply));
  EXPECT_THAT(values, testing::ElementsAre(1, 2, 3, 4));
  EXPECT_EQ(client_.last_removal, 9);
}

TEST_F(WireTest, AnEmptyListOfAllowedKeysIsNotNoList) {
  const int64_t no_lists[] = {0}, one_list[] = {0, 0};
  calls::Search asked = {}, served = {};
  asked.request = {
      {}, 1, false, {KeyLists{{}, no_lists}, KeyLists{{}, one_list}}};
  pb::SearchRequest request;
  client_.Carry(asked, request);
  server_.Carry(served, request = Send(request));
  ASSERT_TRUE(served.request.filters.allow.has_value());
  EXPECT_THAT((*served.request.filters.allow)[0], testing::IsEmpty());
}

TEST_F(WireTest, EachKindOfFilterArrivesInItsOwnPlace) {
  const int64_t starts[] = {0, 1};
  const float query[] = {1, 2};
  calls::Search asked = {}, served = {};
  asked.request = {query, 1};
  for (const FilterKind& kind : kFilterKinds)
    asked.request.filters.*kind.lists = {{&kind.name, 1}, starts};
  pb::SearchRequest request;
  client_.Carry(asked, request);
  server_.Carry(served, request = Send(request));
  for (const FilterKind& kind : kFilterKinds) {
    ASSERT_TRUE((served.request.filters.*kind.lists).has_value()) << kind.name;
    EXPECT_THAT((*(served.request.filters.*kind.lists))[0],
                testing::ElementsAre(kind.name));
  }
}

TEST_F(WireTest, AFieldOfTheWrongSizeIsNamed) {
  calls::Assign served = {};
  pb::AssignRequest request;
  request.values.bytes = "abc";
  EXPECT_EQ(StatusOf([&] { server_.Carry(served, request); }).message(),
            "The field values has 3 bytes, but must have 0.");
}

}  // namespace

}  // namespace carls
