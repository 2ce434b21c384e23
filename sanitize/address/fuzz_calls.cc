#include <map>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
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
#include "sanitize/address/mutate_file.h"
#include "sanitize/address/mutate_message.h"
#include "sanitize/common/memory_transport.h"
#include "sanitize/common/schema.h"
#include "sanitize/common/together.h"

namespace carls::sanitize {
namespace {

// For each method, the requests of some calls.
using Recording = std::map<std::string, std::vector<Messages>>;

std::unique_ptr<Server> OneThreadServer() {
  ServerOptions options = LoopbackServer();
  options.threads = 1;
  return ValueOf(Server::Start(options));
}

// Listens in on a client, so that the valid requests are the real ones.
Recording RecordCalls(const Workload& workload, const Server& server,
                      Dice& dice) {
  Recording recording;
  network = [&](absl::string_view method, const Messages& requests) {
    recording[std::string(method)].push_back(requests);
    return CallInMemory(method, requests);
  };
  const absl::Cleanup stop_listening = [] { network = CallInMemory; };
  const Threads one_thread;
  Client table = RemoteTable(workload.options, dice.OneIn(2), server.address());
  User user(table, workload, dice.Fork(), one_thread,
            dice.Below(User::kSamplers));
  ExpectOk(user.Fill());
  for (int pass = 0; pass < 2; ++pass) {
    for (User::Action action : user.Plan()) ExpectOk((user.*action)());
  }
  ExpectOk(TrainTogether(workload, server.address(), dice));
  return recording;
}

// A method that no User calls starts from an empty request.
Messages ValidRequests(const protobuf::MethodDescriptor& method,
                       const Recording& recording, const std::string& table,
                       Dice& dice) {
  const auto found = recording.find(std::string(method.name()));
  Messages requests =
      found == recording.end() ? Messages(1) : dice.Among(found->second);
  if (method.input_type()->FindFieldByName("header") == nullptr)
    return requests;
  const auto first = NewMessage(method.input_type()->full_name());
  Expect(first->ParseFromString(requests[0]), "a recorded request parses");
  protobuf::Message& sent = *first->GetReflection()->MutableMessage(
      first.get(), method.input_type()->FindFieldByName("header"));
  auto header = ValueOf(Parse<pb::Header>(sent.SerializeAsCord()));
  // Else the server would skip a write as a repeat, and find a table open.
  header.client = 0;
  header.table = method.name() == "Open" ? absl::StrCat(dice.Bits()) : table;
  // The fuzzed table must stay.
  if (method.name() == "Drop") header.table = "spare";
  Expect(sent.ParseFromString(Serialize(header)), "a header parses");
  requests[0] = first->SerializeAsString();
  return requests;
}

// Sends a file whose checksums are good in one message.
void MutateRestoredFile(Messages& requests, Dice& dice) {
  std::string file;
  for (const std::string& request : requests)
    file += std::string(
        ValueOf(Parse<pb::RestoreRequest>(absl::Cord(request))).data.bytes);
  auto whole = ValueOf(Parse<pb::RestoreRequest>(absl::Cord(requests[0])));
  whole.data.bytes = MutateRecords(file, dice);
  whole.size = whole.data.bytes.size();
  requests = {std::string(Serialize(whole))};
}

// The mutated calls may have made tables with strange configs.
void UseEachTable(const Server& server, const Workload& workload, Dice& dice) {
  const auto client = ValueOf(Connection::Create(server.address(), {}));
  for (const TableInfo& info : ValueOf(client->List({}))) {
    TableOptions options = ValueOf(ParseTableOptions(info.config));
    options.name = info.name;
    const bool fuzzed = info.name == workload.options.name;
    Client table = RemoteTable(options, true, server.address());
    ExpectSaveLoads(table);
    UseBriefly(table, workload, fuzzed ? SIZE_MAX : 6, dice);
    ExpectSaveLoads(table);
  }
}

}  // namespace

void FuzzRequests(Round& round) {
  Dice& dice = round.dice;
  const Workload workload = ChooseWorkload(round, Size::kTiny);
  const auto server = OneThreadServer();
  const Recording recording = RecordCalls(workload, *server, dice);
  int accepted = 0;
  for (int pass = 0; pass < 40; ++pass) {
    for (int i = 0; i < Service().method_count(); ++i) {
      const protobuf::MethodDescriptor& method = *Service().method(i);
      Messages requests =
          ValidRequests(method, recording, workload.options.name, dice);
      if (method.name() == "Restore" && dice.OneIn(2)) {
        MutateRestoredFile(requests, dice);
      } else {
        MutateStream(method.input_type()->full_name(), requests, dice);
      }
      const absl::Status status = CallInMemory(method.name(), requests).status;
      ExpectOkOrRefusal(status);
      accepted += status.ok() && recording.count(std::string(method.name()));
      ++round.tally["calls"];
    }
  }
  Expect(accepted > 0, "some changed requests get past the checks");
  round.tally["calls accepted"] += accepted;
  UseEachTable(*server, workload, dice);
}

void FuzzReplies(Round& round) {
  Dice& dice = round.dice;
  const Workload workload = ChooseWorkload(round, Size::kTiny);
  const auto server = OneThreadServer();
  const Threads one_thread;
  Client table =
      RemoteTable(workload.options, dice.OneIn(2), server->address());
  User user(table, workload, dice.Fork(), one_thread,
            dice.Below(User::kSamplers));
  ExpectOk(user.Fill());
  network = [&](absl::string_view name, const Messages& requests) {
    Answer answer = CallInMemory(name, requests);
    const protobuf::Descriptor& type =
        *Service().FindMethodByName(name)->output_type();
    if (answer.status.ok() && type.field_count() > 0) {
      MutateStream(type.full_name(), answer.replies, dice);
      ++round.tally["replies"];
    }
    return answer;
  };
  const absl::Cleanup stop_mutating = [] { network = CallInMemory; };
  for (int pass = 0; pass < 8; ++pass) {
    for (User::Action action : user.Plan()) {
      const absl::Status status = (user.*action)();
      // A missing reply is an internal error.
      if (!absl::IsInternal(status)) ExpectOkOrRefusal(status);
      round.tally["actions refused"] += !status.ok();
    }
    TrainTogether(workload, server->address(), dice).IgnoreError();
  }
}

}  // namespace carls::sanitize
