#include <map>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "generated/protos.h"
#include "kernels/base/threads.h"
#include "kernels/client/client.h"
#include "kernels/config/config.h"
#include "kernels/config/proto.h"
#include "kernels/model/options.h"
#include "kernels/remote/connection.h"
#include "kernels/server/server.h"
#include "kernels/service/messages.h"
#include "sanitize/address/aftermath.h"
#include "sanitize/address/fuzzers.h"
#include "sanitize/common/schema.h"
#include "sanitize/common/together.h"

namespace carls::sanitize {
namespace {

using test::Answer;
using test::Messages;

// No fewer than the service has methods, and a plan has actions.
constexpr size_t kMethods = 48, kActions = 28;
// Of an action, whose replies can be replaced.
constexpr size_t kFirstCalls = 3;

std::unique_ptr<Server> OneThreadServer() {
  ServerOptions options = LoopbackServer();
  options.threads = 1;
  return Server::Start(options);
}

// Listens in on a client, so that the valid requests are the real ones. A
// method that none calls starts from an empty request.
Messages ValidRequests(const protobuf::MethodDescriptor& method,
                       const Workload& workload, Dice dice) {
  Messages requests(1);
  network.route = [&](absl::string_view called, const Messages& sent) {
    if (called == method.name()) requests = sent;
    return network.Deliver(called, sent);
  };
  const absl::Cleanup stop_listening = [] { network.route = nullptr; };
  const auto server = OneThreadServer();
  const Threads one_thread;
  Client table = RemoteTable(workload.options, false, server->address());
  User user(table, workload, dice.Fork(), one_thread,
            dice.Below(User::kSamplers));
  user.Fill();
  for (User::Action action : user.Plan()) (user.*action)();
  TrainTogether(workload, server->address(), dice);

  const auto* field = method.input_type()->FindFieldByName("header");
  if (field == nullptr) return requests;
  const auto first = NewMessage(method.input_type()->full_name());
  Expect(first->ParseFromString(requests[0]), "a recorded request parses");
  // It goes to another server, which knows neither this client nor this id.
  pb::Header header;
  header.table = method.name() == "Open" ? "another" : workload.options.name;
  Expect(first->GetReflection()
             ->MutableMessage(first.get(), field)
             ->ParseFromString(Serialize(header)),
         "a header parses");
  requests[0] = first->SerializeAsString();
  return requests;
}

void FuzzRequest(Round& round, Input& input) {
  const Workload workload = ChooseWorkload(round, Size::kTiny);
  const size_t methods = Service().method_count();
  Expect(methods <= kMethods, "each method has a variant");
  const auto& method = *Service().method(input.variant() % methods);
  const Messages requests = input.PiecesFor([&, dice = round.dice.Fork()] {
    return ValidRequests(method, workload, dice);
  });
  const auto server = OneThreadServer();
  Client filled = RemoteTable(workload.options, true, server->address());
  User(filled, workload, round.dice.Fork(), {}).Fill();
  // Even a recorded request may rest on calls that this server has not had.
  const absl::Status status = network.Deliver(method.name(), requests).status;
  if (!status.ok()) return ExpectOkOrRefusal(status);
  input.Accepts(status);
  // It may have made a table with a strange config.
  const auto client = Connection::Create(server->address(), {});
  for (const pb::TableInfo& info : client->List({})) {
    TableOptions options = ParseTableOptions(info.config);
    options.name = info.name;
    Client table = RemoteTable(options, true, server->address());
    UseBriefly(table, workload, 3, round.dice);
    if (options.min_count == 1) ExpectSaveLoads(table);
  }
}

void FuzzReply(Round& round, Input& input) {
  const Workload workload = ChooseWorkload(round, Size::kTiny);
  const auto server = OneThreadServer();
  const Threads one_thread;
  Client table =
      RemoteTable(workload.options, round.dice.OneIn(2), server->address());
  User user(table, workload, round.dice.Fork(), one_thread,
            round.dice.Below(User::kSamplers));
  user.Fill();
  int calls_before = input.variant() / kActions;
  network.route = [&](absl::string_view method, const Messages& requests) {
    Answer answer = network.Deliver(method, requests);
    if (calls_before-- == 0 && answer.status.ok())
      answer.replies = input.PiecesFor([&] { return answer.replies; });
    return answer;
  };
  const absl::Cleanup stop_replacing = [] { network.route = nullptr; };
  const std::vector<User::Action> actions = User::Actions();
  Expect(actions.size() < kActions, "each action has a variant");
  const size_t action = input.variant() % kActions;
  const absl::Status status =
      STATUS_OF(action < actions.size()
                    ? (user.*actions[action])()
                    : TrainTogether(workload, server->address(), round.dice));
  // A missing reply is an internal error.
  if (!absl::IsInternal(status)) input.Accepts(status);
}

}  // namespace

const Target kRequests = {FuzzRequest, kMethods};
const Target kReplies = {FuzzReply, kFirstCalls * kActions};

}  // namespace carls::sanitize
