#pragma once

#include <string>
#include <vector>

#include "kernels/base/threads.h"
#include "kernels/client/client.h"
#include "kernels/model/assignment.h"
#include "kernels/model/draw.h"
#include "kernels/model/gradient.h"
#include "kernels/model/keys.h"
#include "kernels/model/similarity.h"
#include "sanitize/common/dice.h"
#include "sanitize/common/workload.h"

namespace carls::sanitize {

// Does to a table what the ops do, with valid arguments, in arrays of the exact
// size. Not synchronised.
class User {
 public:
  using Action = void (User::*)();

  // The references must outlive it. Each draw has the next of the samplers,
  // from `first_sampler` on.
  User(Client& table, const Workload& workload, Dice dice,
       const Threads& threads, size_t first_sampler = 0)
      : table_(table),
        workload_(workload),
        dim_(table.options().dim),
        dice_(dice),
        threads_(threads),
        next_sampler_(first_sampler) {}

  // Every action below. Those that train on a draw come kDraws times in all.
  static std::vector<Action> Actions();
  // The same, shuffled.
  std::vector<Action> Plan();
  static constexpr size_t kDraws = 4;
  static constexpr size_t kSamplers = 12;

  // Gives most of the vocabulary a row.
  void Fill();

  void TrainLookup();
  void TrainFeatures();
  void TrainLoss();
  void TrainLogits();
  void TakeStep();
  void Evaluate();
  void Search();
  void SearchRoughly();
  void Score();
  void Tag();
  void Untag();
  void SampleKeys();
  void SampleNegatives();
  void Inspect();
  void Export();
  void Add();
  void Assign();
  void WarmStart();
  void Remove();
  void SetLearningRate();
  void SaveAndRestore();
  void Forget();
  // Saves a table and two lots of changes, and restores them.
  void Archive();
  // Returns the save of a state, as changes to the state `since` if it can.
  std::string SaveVersion(int64_t mark, int64_t since);

  struct Lists {
    KeyLists lists() const { return {keys.keys(), starts}; }

    OwnedKeys keys;
    std::vector<int64_t> starts;
  };
  Lists SomeLists(size_t count, size_t least = 0);
  DrawRequest SomeDraw(size_t sampler, bool fill_masked);

 private:
  std::string KeyOf(size_t word) const;
  // With repeats and padding.
  OwnedKeys SomeKeys(size_t count);
  OwnedKeys SomeKeys() { return SomeKeys(UpTo(workload_.keys)); }
  // One list for all of `count`, or one for each.
  Lists SomeTags(size_t count);
  std::vector<float> SomeFloats(size_t count);
  size_t UpTo(size_t most);
  Similarity SomeSimilarity();

  // Makes up the values.
  void Write(Assignment assignment);
  void SearchAt(std::optional<float> temperature, bool roughly = false);
  void Queue(Gradient gradient);

  Client& table_;
  const Workload& workload_;
  const size_t dim_;
  Dice dice_;
  const Threads& threads_;
  size_t next_sampler_;
};

}  // namespace carls::sanitize
