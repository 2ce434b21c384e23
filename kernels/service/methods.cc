#include "kernels/service/methods.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/io/guarded.h"
#include "kernels/service/answers.h"

namespace carls {
namespace {

absl::Status List(const Exchange& call, const Proto&) {
  for (HostedTable* table : call.catalog.All())
    CARLS_RETURN_IF_ERROR(call.SendInfo(*table, false));
  return absl::OkStatus();
}

absl::Status Open(const Exchange& call, const Proto& request) {
  CARLS_ASSIGN_OR_RETURN(
      HostedTable * table,
      call.catalog.Open(request.Child("header").Bytes("table"),
                        request.Bytes("config")));
  return call.SendInfo(*table);
}

absl::Status Describe(const TableExchange& call) {
  return call.SendInfo(call.table);
}

// Reads the positives of a request for `kAnswer`.
template <absl::Status kAnswer(const TableExchange&, const Positives&)>
absl::Status OnPositives(const TableExchange& call) {
  CARLS_ASSIGN_OR_RETURN(
      const auto lists,
      ReadKeyLists(call.request.Child("positives"), call.key_type()));
  return kAnswer(call,
                 Positives(lists.lists(), call.table.options().padding_key));
}

// The same for the batch of a LossRequest.
template <absl::Status kAnswer(const TableExchange&, Batch)>
absl::Status OnBatch(const TableExchange& call, const Positives& positives) {
  CARLS_ASSIGN_OR_RETURN(const auto inputs,
                         ReadArray<float>(call.request, "inputs", call.dim(),
                                          positives.examples()));
  return kAnswer(call,
                 {positives, inputs.span(), call.request.Bool("unit_rows"),
                  call.request.Bool("own_directions")});
}

template <absl::Status kAnswer(const TableExchange&)>
absl::Status OnTable(const Exchange& call, const Proto& request) {
  const Proto header = request.Child("header");
  CARLS_ASSIGN_OR_RETURN(
      HostedTable * table,
      call.catalog.Find(header.Bytes("table"), header.Int("table_id")));
  return kAnswer({call, request, *table});
}

constexpr std::pair<const char*,
                    absl::Status (*)(const Exchange&, const Proto&)>
    kAnswers[] = {
        {"List", List},
        {"Open", Open},
        {"Describe", OnTable<Describe>},
        {"Lookup", OnTable<answers::Lookup>},
        {"Counts", OnTable<answers::Counts>},
        {"Slots", OnTable<answers::Slots>},
        {"Export", OnTable<answers::Export>},
        {"Search", OnTable<answers::Search>},
        {"Add", OnTable<answers::Add>},
        {"Remove", OnTable<answers::Remove>},
        {"Assign", OnTable<answers::Assign>},
        {"Apply", OnTable<answers::Apply>},
        {"SetLearningRate", OnTable<answers::SetLearningRate>},
        {"Weigh", OnTable<answers::Weigh>},
        {"DrawSample", OnTable<OnPositives<answers::DrawSample>>},
        {"PerExampleLoss",
         OnTable<OnPositives<OnBatch<answers::PerExampleLoss>>>},
        {"ExactLoss", OnTable<OnPositives<OnBatch<answers::ExactLoss>>>},
        {"Save", OnTable<answers::Save>},
        {"Restore", OnTable<answers::Restore>},
};

}  // namespace

std::vector<Method> ServiceMethods(Catalog& catalog, const Threads& threads) {
  std::vector<Method> methods;
  for (const auto& [name, answer] : kAnswers) {
    const MethodTypes types = TypesOf(absl::StrCat(kServiceName, ".", name));
    methods.push_back(
        {name,
         [types, answer = answer, &catalog, &threads](MessageStream& stream) {
           return Guarded([&]() -> absl::Status {
             Cancellation cancellation([&] { return stream.IsCancelled(); });
             const Threads own = threads.With(&cancellation);
             const Exchange call = {types, stream, catalog, own};
             CARLS_ASSIGN_OR_RETURN(const Proto request, call.Receive());
             return answer(call, request);
           });
         }});
  }
  return methods;
}

}  // namespace carls
