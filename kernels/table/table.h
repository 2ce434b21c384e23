// The table that the ops and the NumPy binding are clients of.
#pragma once

#include <memory>

#include "kernels/client/client.h"
#include "kernels/store/calls.h"
#include "kernels/table/arguments.h"

namespace carls {

class CombiningStore;
class LocalStore;
class RemoteStore;

// See SearchRequest.
struct SearchArrays {
  Array<float> inputs;
  int64_t k;
  std::optional<bool> cosine = {};
  FilterArrays filters = {};
  float recall = 1;
  bool popular = false;
  std::optional<KeyArray> own = {};
  bool reads_own = false;
  std::optional<float> temperature = {};
  // With this, the results go on with the ranks, and a draw's log totals.
  bool is_shard = false;
  std::optional<float> loss_temperature = {};
};

// Rows by key, in this process or on a server. A method checks its arrays, runs
// one call of store/calls.h, which says what that does, and makes its results
// in the order that its comment lists them. One that fails throws a Failure and
// changes nothing. Safe to call from many threads.
class Table {
 public:
  enum class Role {
    kTrainer,
    kManualTrainer,  // Only Client::ApplyWaiting applies its gradients.
    // The small searches of these two share scans, if the table is local.
    kWriter,
    kReader,  // It refuses writes.
  };

  // Without a `store`, it starts empty.
  Table(TableOptions options, Role role,
        std::unique_ptr<LocalStore> store = nullptr);
  Table(TableOptions options, Role role, const std::string& address,
        int64_t timeout_ms);
  // An empty reader, which takes the saves of a table with these options
  // through its store. It keeps nothing that only training needs.
  static std::shared_ptr<Table> Replica(const TableOptions& trained,
                                        std::shared_ptr<Disk> disk = nullptr);
  // A remote trainer sends its waiting step, which other clients will read.
  ~Table();

  const TableOptions& options() const { return client_->options(); }
  // A replica's is that of the table that it follows.
  const std::string& config() const { return config_; }
  bool is_read_only() const { return role_ == Role::kReader; }

  Stats Describe(const Threads& threads);
  // The rows. Returns the keys, checked.
  ViewedKeys Lookup(const KeyArray& keys, Unknown unknown, bool biased,
                    const Results& results, const Threads& threads);
  // A row for each of the feature's lists.
  void Pool(const FeatureArrays& feature, Unknown unknown,
            const Results& results, const Threads& threads);
  // The counts, and whether each key has a row.
  void Counts(const KeyArray& keys, const Results& results,
              const Threads& threads);
  // n keys, and their counts.
  void MostCommon(int64_t n, const Results& results, const Threads& threads);
  // The keys, and their scores.
  void Search(const SearchArrays& search, const Results& results,
              const Threads& threads);
  // A score for each key.
  void Score(const Array<float>& inputs, const KeyArray& keys,
             std::optional<bool> cosine, const Results& results,
             const Threads& threads);
  // The tags, and the row splits that give each key its list.
  void Tags(const KeyArray& keys, const Results& results,
            const Threads& threads);
  // The keys and their rows. Whatever else `rows` asks for is left in it.
  void Export(calls::Export& rows, const Results& results,
              const Threads& threads);
  // Replaces the file whole or not at all.
  void Save(const std::string& path, const Threads& threads);

  void Assign(const AssignmentArrays& rows, const Threads& threads);
  void Remove(const KeyArray& keys, const Threads& threads);
  // Returns how many of the keys have no row.
  int64_t Tag(const KeyArray& keys, const KeyArray& tags,
              const Threads& threads);
  void Untag(const KeyArray& keys, const std::optional<KeyArray>& tags,
             const Threads& threads);

  // Any other call, with arguments that have been checked.
  template <class Call>
  void Run(Call&& call, const Threads& threads) {
    if (calls::kWrites<std::decay_t<Call>>) CheckWritable();
    client_->Run(call, threads);
  }

  // The parts, for training and for a server. They refuse no write.
  Client& client() const { return *client_; }
  Store& store() const { return *store_; }
  // One of these two is null.
  LocalStore* local() const { return local_.get(); }
  RemoteStore* remote() const { return remote_; }
  // How many searches have been answered by a scan that they shared.
  int64_t combined_searches() const;

 private:
  void CheckWritable() const;

  const Role role_;
  std::string config_;
  std::shared_ptr<LocalStore> local_;
  RemoteStore* remote_ = nullptr;
  CombiningStore* combining_ = nullptr;
  std::shared_ptr<Store> store_;
  std::shared_ptr<Client> client_;
};

}  // namespace carls
