#include "kernels/model/feature.h"

#include <charconv>

#include "absl/algorithm/container.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// Makes a table's key of a prefix and of one part or several, as
// docs/file-format.md defines it. Saved tables depend on the result.
class KeyMaker {
 public:
  KeyMaker(KeyType type, const Feature& feature)
      : type_(type),
        columns_(feature.columns),
        start_(Fingerprint(feature.prefix)) {
    if (feature.prefix.empty()) return;
    AppendEscaped(feature.prefix);
    text_ += ':';
    prefix_bytes_ = text_.size();
  }

  // Takes a part for each column. The key is good until the next call.
  Key Make(absl::Span<const Key> parts) {
    text_.resize(prefix_bytes_);
    number_ = start_;
    for (size_t c = 0; c < parts.size(); ++c) {
      const bool integer = columns_[c].type == KeyType::kInt64;
      if (type_ == KeyType::kInt64) {
        number_ = Random::Forked(
            number_, integer ? Int64Value(parts[c]) : Fingerprint(parts[c]));
        continue;
      }
      if (c > 0) text_ += '|';
      if (integer) {
        char digits[20];
        text_.append(
            digits,
            std::to_chars(digits, std::end(digits), Int64Value(parts[c])).ptr);
      } else if (parts.size() > 1) {
        AppendEscaped(parts[c]);
      } else {
        text_.append(parts[c]);
      }
    }
    return type_ == KeyType::kInt64 ? Int64Key(number_) : text_;
  }

 private:
  void AppendEscaped(Key part) {
    for (char byte : part) {
      if (byte == '\\' || byte == ':' || byte == '|') text_ += '\\';
      text_ += byte;
    }
  }

  const KeyType type_;
  const std::vector<Column>& columns_;
  const int64_t start_;
  size_t prefix_bytes_ = 0;
  std::string text_;
  int64_t number_ = 0;
};

// An input of the other type has that type's default.
Key PaddingOf(const Column& column, const TableOptions& options) {
  static constexpr int64_t kInteger = -1;
  return column.type == options.key_type  ? options.padding_key
         : column.type == KeyType::kInt64 ? Int64Key(kInteger)
                                          : Key();
}

// At least as many as there will be.
double KeysOf(const Feature& feature, const TableOptions& options,
              bool keep_padding) {
  if (feature.columns.size() == 1) return feature.columns[0].size();
  double total = 0;
  for (size_t bag = 0; bag < feature.bag_count; ++bag) {
    double product = 1;
    for (const Column& column : feature.columns) {
      size_t count = 0;
      for (size_t i = column.StartOf(bag); i < column.StartOf(bag + 1); ++i)
        count += keep_padding || column[i] != PaddingOf(column, options);
      product = std::min(product * count, 1e30);
    }
    total += product;
  }
  return total;
}

// Moves on to the next combination, the last list fastest, if there is one.
bool NextCombination(const std::vector<std::vector<size_t>>& lists,
                     std::vector<size_t>& places) {
  for (size_t c = lists.size(); c-- > 0; places[c] = 0) {
    if (++places[c] < lists[c].size()) return true;
  }
  return false;
}

}  // namespace

Bags Bags::Of(absl::Span<const Feature> features, const TableOptions& options,
              bool keep_padding) {
  Bags bags;
  double keys = 0;
  size_t count = 0;
  for (const Feature& feature : features) {
    keys += KeysOf(feature, options, keep_padding);
    count += feature.bag_count;
    bags.weighted_ |= feature.weights.has_value();
  }
  if (std::max<double>(keys, count) > kMaxBatch) {
    Refuse("The features of table \"", options.name, "\" have ", keys,
           " keys in ", count, " lists, but may have ", kMaxBatch, " of each.");
  }
  CheckMemory(40 * keys + 12.0 * count, "This lookup");
  bags.starts_.reserve(count + 1);
  bags.factors_.reserve(count);
  if (features.size() == 1 &&
      bags.Adopt(features[0], options.padding_key, keep_padding))
    return bags;
  if (options.key_type == KeyType::kInt64) {
    bags.keys_ = Keys::Of((bags.integers_ = Buffer<int64_t>(keys)).span());
  } else {
    bags.keys_ = (bags.strings_ = Buffer<Key>(keys)).span();
  }
  for (const Feature& feature : features) {
    if (feature.MakesKeys()) {
      bags.AppendMade(feature, options, keep_padding);
    } else {
      bags.AppendGiven(feature, options.padding_key, keep_padding);
    }
    bags.AppendFactors(feature);
  }
  return bags;
}

bool Bags::Adopt(const Feature& feature, Key padding, bool keep_padding) {
  const Column& column = feature.columns[0];
  if (feature.MakesKeys()) return false;
  if (column.type == KeyType::kInt64) {
    if (!keep_padding && simd::Contains(column.integers.data(), column.size(),
                                        Int64Value(padding)))
      return false;
    keys_ = Keys::Of(column.integers);
  } else {
    if (!keep_padding && absl::c_linear_search(column.strings, padding))
      return false;
    keys_ = column.strings;
  }
  starts_.resize(feature.bag_count + 1);
  for (size_t bag = 0; bag < starts_.size(); ++bag)
    starts_[bag] = column.StartOf(bag);
  for (size_t i = 0; weighted_ && i < keys_.size(); ++i)
    AppendWeight(feature, i);
  AppendFactors(feature);
  return true;
}

void Bags::AppendGiven(const Feature& feature, Key padding, bool keep_padding) {
  const Column column = feature.columns[0];
  const auto append = [&](const auto* given, const auto blank, auto* keys) {
    const auto is_padding = [&](size_t i) { return given[i] == blank; };
    size_t count = starts_.back();
    for (size_t bag = 0, i = 0; bag < feature.bag_count; ++bag) {
      const size_t begin = i, end = column.StartOf(bag + 1);
      for (; i < end; ++i) {
        const bool kept = keep_padding | !is_padding(i);
        keys[count] = given[i];
        count += kept;
      }
      for (size_t source = begin; weighted_ && source < end; ++source) {
        if (keep_padding || !is_padding(source)) AppendWeight(feature, source);
      }
      starts_.push_back(count);
    }
  };
  if (column.type == KeyType::kInt64) {
    append(column.integers.data(), Int64Value(padding), integers_.data());
  } else {
    append(column.strings.data(), padding, strings_.data());
  }
}

void Bags::AppendMade(const Feature& feature, const TableOptions& options,
                      bool keep_padding) {
  const std::vector<Column>& columns = feature.columns;
  KeyMaker maker(options.key_type, feature);
  // Of each column, which keys the bag takes, and which of those is next.
  std::vector<std::vector<size_t>> lists(columns.size());
  std::vector<size_t> places(columns.size());
  std::vector<Key> parts(columns.size());
  size_t count = starts_.back();
  for (size_t bag = 0; bag < feature.bag_count;
       ++bag, starts_.push_back(count)) {
    bool more = true;
    for (size_t c = 0; c < columns.size(); ++c) {
      lists[c].clear();
      for (size_t i = columns[c].StartOf(bag); i < columns[c].StartOf(bag + 1);
           ++i) {
        if (keep_padding || columns[c][i] != PaddingOf(columns[c], options))
          lists[c].push_back(i);
      }
      more &= !lists[c].empty();
    }
    for (; more; more = NextCombination(lists, places)) {
      bool padding = false;
      for (size_t c = 0; c < columns.size(); ++c) {
        parts[c] = columns[c][lists[c][places[c]]];
        padding |= keep_padding && parts[c] == PaddingOf(columns[c], options);
      }
      const Key key = padding ? options.padding_key : maker.Make(parts);
      if (!keep_padding && SameKey(key, options.padding_key)) continue;
      Keep(key, count++);
      const size_t c = feature.weighted_column;
      if (weighted_) AppendWeight(feature, lists[c][places[c]]);
    }
  }
}

void Bags::AppendWeight(const Feature& feature, size_t source) {
  weights_.push_back(feature.weights ? (*feature.weights)[source] : 1);
  sources_.push_back(source);
}

void Bags::AppendFactors(const Feature& feature) {
  const bool root = feature.combiner == Combiner::kSqrtn;
  if (!root && feature.combiner != Combiner::kMean)
    return factors_.resize(starts_.size() - 1, 1);
  for (size_t bag = factors_.size(); bag + 1 < starts_.size(); ++bag) {
    double total = feature.weights ? 0 : starts_[bag + 1] - starts_[bag];
    for (int64_t i = starts_[bag]; feature.weights && i < starts_[bag + 1]; ++i)
      total += double{weights_[i]} * (root ? weights_[i] : 1);
    factors_.push_back(total == 0 ? 0 : 1 / (root ? std::sqrt(total) : total));
  }
}

void Bags::Keep(Key made, size_t place) {
  if (keys_.integers()) {
    integers_[place] = Int64Value(made);
    return;
  }
  if (made.size() > kMaxKeyBytes)
    CheckRange("The length of a key with its prefix or cross", made.size(), 0,
               kMaxKeyBytes);
  if (made.size() > room_.size()) {
    const size_t bytes = std::max(
        made.size(), size_t{4096} << std::min<size_t>(blocks_.size(), 8));
    CheckMemory(bytes, "Making these keys");
    room_ = blocks_.emplace_back(bytes).span();
  }
  strings_[place] = Key(room_.data(), made.size());
  CopyKey(made, room_.data());
  room_.remove_prefix(made.size());
}

}  // namespace carls
