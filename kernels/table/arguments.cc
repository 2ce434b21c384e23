#include "kernels/table/arguments.h"

#include <algorithm>
#include <atomic>

#include "absl/algorithm/container.h"
#include "kernels/base/limits.h"
#include "kernels/config/config.h"

namespace carls {
namespace {

const char* KeyTypeName(KeyType type) {
  return type == KeyType::kString ? "string" : "int64";
}

void CheckBatch(int64_t count, absl::string_view name, const char* of_what) {
  if (count > kMaxBatch)
    Refuse(name, " has ", count, of_what, ", but may have ", kMaxBatch, ".");
}

void CheckSplits(const KeyArray& keys, absl::string_view name) {
  if (!AreRowSplits(keys.splits, keys.size))
    Refuse("The row splits of ", name, " must rise from 0 to ", keys.size, ".");
}

std::vector<int64_t> OneList(size_t size) {
  return {0, static_cast<int64_t>(size)};
}

// Where the list of each example starts. `advice` ends an error.
std::vector<int64_t> StartsOf(const KeyArray& keys, absl::string_view name,
                              const Shape& leading,
                              absl::string_view advice = "") {
  const size_t examples = ElementCount(leading);
  if (keys.is_ragged() && keys.splits.size() - 1 != examples)
    Refuse(name, " has ", keys.splits.size() - 1, " lists, but must have ",
           examples, ".", advice);
  const bool also_fits =
      keys.is_ragged()
          ? keys.shape.empty()
          : !keys.shape.empty() && WithoutLastAxis(keys.shape) == leading;
  if (keys.shape != leading && !also_fits)
    Refuse(name, " has shape ", ShapeText(keys.shape), ", but must have shape ",
           ShapeText(leading), ", with or without one more axis.", advice);
  if (keys.is_ragged()) {
    CheckSplits(keys, name);
    return {keys.splits.begin(), keys.splits.end()};
  }
  std::vector<int64_t> starts(examples + 1);
  const size_t width = examples == 0 ? 0 : keys.size / examples;
  for (size_t i = 0; i <= examples; ++i) starts[i] = i * width;
  return starts;
}

// The same, unless the keys are one list for all examples.
std::vector<int64_t> BroadcastStarts(const KeyArray& keys,
                                     absl::string_view name,
                                     const Shape& leading,
                                     absl::string_view advice = "") {
  const bool is_one = keys.is_ragged()
                          ? keys.splits.size() == 2 && keys.shape.size() <= 1
                          : keys.shape.size() == 2 && keys.shape[0] == 1;
  return StartsOf(keys, name,
                  is_one && keys.shape != leading ? Shape{1} : leading, advice);
}

// Each of `copies` lists has the keys of all `parts`.
CheckedLists Repeated(std::initializer_list<Keys> parts, size_t copies) {
  size_t size = 0;
  for (Keys part : parts) size += part.size();
  CheckMemory(2.0 * sizeof(Key) * size * copies, "exclude");
  Buffer<Key> keys(size * copies);
  std::vector<int64_t> starts(copies + 1);
  Key* next = keys.begin();
  for (size_t copy = 1; copy <= copies; ++copy) {
    for (Keys part : parts) next = std::copy(part.begin(), part.end(), next);
    starts[copy] = copy * size;
  }
  return {std::move(keys), std::move(starts)};
}

// Sets the column's lists, and returns their arrangement.
Shape DivideColumn(const FeatureArrays& feature, const KeyArray& keys,
                   Column& column) {
  if (keys.is_ragged()) {
    CheckSplits(keys, feature.name);
    column.splits = keys.splits;
    return {static_cast<int64_t>(keys.splits.size() - 1)};
  }
  const bool crossed = feature.columns.size() > 1;
  const size_t rank = keys.shape.size();
  column.width = 1;
  if (crossed ? rank == 1 : feature.combiner == Combiner::kNone)
    return keys.shape;
  if (crossed ? rank != 2 : rank < 2) {
    Refuse(feature.name, " has keys of shape ", ShapeText(keys.shape), ", but ",
           crossed ? "a cross needs [batch] or [batch, keys]."
                   : "a combiner needs a batch of lists, [batch, ..., keys], "
                     "or it would pool the whole batch.");
  }
  column.width = keys.shape.back();
  return WithoutLastAxis(keys.shape);
}

}  // namespace

void Results::CheckRoom(const Shape& shape, size_t element_bytes) {
  double bytes = element_bytes;
  for (int64_t size : shape) {
    CheckRange("The size of an axis", size, 0, INT64_MAX);
    bytes *= size;
  }
  try {
    CheckMemory(bytes, "");
  } catch (const Failure& failure) {
    Fail(failure.code(), "A result of shape ", ShapeText(shape),
         failure.message());
  }
}

TableOptions NamedOptions(const std::string& name, const std::string& config) {
  TableOptions options = ParseTableOptions(config);
  options.name = name;
  return options;
}

Combiner CombinerOf(absl::string_view name) {
  constexpr absl::string_view kNames[] = {"", "sum", "mean", "sqrtn"};
  const auto found = absl::c_find(kNames, name);
  if (found == std::end(kNames))
    Refuse("combiner is \"", name, "\", but must be sum, mean or sqrtn.");
  return static_cast<Combiner>(found - kNames);
}

void Arguments::CheckKeyType(KeyType type, absl::string_view name) const {
  if (type != options_.key_type)
    Refuse(name, " has dtype ", KeyTypeName(type), ", but table \"",
           options_.name, "\" has ", KeyTypeName(options_.key_type), " keys.");
}

Buffer<Key> Arguments::ReadStrings(const KeyArray& strings,
                                   absl::string_view name,
                                   absl::string_view one) const {
  CheckBatch(strings.size, name, " keys");
  const auto is_long = [](Key key) { return key.size() > kMaxKeyBytes; };
  Buffer<Key> keys(strings.size);
  std::atomic<bool> any_is_long = false;
  threads_.For(keys.size(), 8 * Grain(0), [&](size_t begin, size_t end) {
    if (strings.view(strings.data, begin, end, keys.data()) > kMaxKeyBytes)
      any_is_long = true;
  });
  if (!any_is_long) return keys;
  const Key* bad = std::find_if(keys.begin(), keys.end(), is_long);
  Refuse(name, " holds ", one, " of ", bad->size(), " bytes, at place ",
         bad - keys.data(), ", but ", one, " may have ", kMaxKeyBytes, ".");
}

ViewedKeys Arguments::ReadKeys(const KeyArray& given,
                               absl::string_view name) const {
  CheckKeyType(given.type(), name);
  if (given.type() == KeyType::kString)
    return ReadStrings(given, name, "a key");
  CheckBatch(given.size, name, " keys");
  return ViewedKeys(
      absl::MakeSpan(static_cast<const int64_t*>(given.data), given.size));
}

Buffer<Key> Arguments::ReadTagNames(const KeyArray& tags,
                                    absl::string_view name) const {
  if (tags.type() != KeyType::kString)
    Refuse(name, " has dtype int64, but tags are strings.");
  return ReadStrings(tags, name, "a tag");
}

Shape Arguments::ReadRows(const Array<float>& rows, absl::string_view name,
                          bool biased) const {
  const Shape& shape = rows.shape;
  // The caller has added the column of biases, and the user has not.
  const int64_t added = options_.width(biased) - options_.dim;
  if (shape.empty())
    Refuse(name, " has shape []. It is a scalar, but must have shape [..., ",
           options_.dim, "].");
  if (shape.back() - added != options_.dim)
    Refuse(name, " has shape ", ShapeText(shape), ", with last dimension ",
           shape.back() - added, ", but that must be ", options_.dim,
           ", the dim of table \"", options_.name, "\".");
  CheckBatch(rows.values.size() / shape.back(), name, " rows");
  return WithoutLastAxis(shape);
}

CheckedLists Arguments::ReadLists(const KeyArray& keys, absl::string_view name,
                                  const Shape& leading) const {
  return {ReadKeys(keys, name), StartsOf(keys, name, leading)};
}

CheckedLists Arguments::ReadTags(const KeyArray& tags,
                                 const Shape& leading) const {
  const bool is_scalar = !tags.is_ragged() && tags.shape.empty();
  return {ReadTagNames(tags, "tags"),
          is_scalar ? OneList(1) : BroadcastStarts(tags, "tags", leading)};
}

CheckedLists Arguments::ReadFilter(const FilterKind& kind,
                                   const KeyArray& given, const Shape& leading,
                                   bool is_draw) const {
  const absl::string_view name = kind.name;
  ViewedKeys keys =
      kind.has_tags() ? ReadTagNames(given, name) : ReadKeys(given, name);
  const size_t rank = given.is_ragged() ? 2 : given.shape.size();
  if (kind.holds == FilterKind::kKeyList && rank != 1)
    Refuse(name, given.is_ragged() ? " is ragged" : " has shape ",
           given.is_ragged() ? "" : ShapeText(given.shape),
           ", but must be one list of keys.");
  if (kind.has_tags() && rank == 0 && keys[0].empty())
    Refuse(name,
           " is \"\", which is padding and no tag. For no condition, pass "
           "None.");
  if (kind.holds != FilterKind::kKeyLists && rank <= 1)
    return {std::move(keys), OneList(given.size)};
  const absl::string_view advice = kind.has_tags() || is_draw ? ""
                                   : kind.rule == FilterRule::kAny
                                       ? " One list for all queries is allow."
                                       : " One list for all queries is deny.";
  return {std::move(keys), BroadcastStarts(given, name, leading, advice)};
}

CheckedFilters Arguments::ReadFilters(const FilterArrays& given,
                                      const Shape& leading,
                                      bool is_draw) const {
  CheckedFilters checked;
  SearchFilters& filters = checked.filters;
  const auto keep = [&](CheckedLists lists) {
    return checked.lists.emplace_back(std::move(lists)).lists();
  };
  for (const auto& [name, array] : given) {
    const FilterKind* kind = absl::c_find_if(
        kFilterKinds, [name = name](auto& kind) { return kind.name == name; });
    if (kind == std::end(kFilterKinds) || (is_draw && name != "exclude"))
      Refuse("This search takes no filter ", name, ".");
    if (filters.*kind->lists) Refuse("The filter ", name, " must come once.");
    filters.*kind->lists = keep(ReadFilter(*kind, array, leading, is_draw));
  }
  // A store wants a list of `exclude` for each query.
  const size_t queries = ElementCount(leading);
  if (filters.exclude && filters.exclude->size() == queries) return checked;
  const Keys for_all = filters.exclude ? filters.exclude->keys : Keys();
  filters.exclude = keep(Repeated({is_draw ? for_all : Keys()}, queries));
  if (!is_draw && !for_all.empty())
    filters.deny = keep(
        Repeated({filters.deny ? filters.deny->keys : Keys(), for_all}, 1));
  return checked;
}

CheckedAssignment Arguments::ReadAssignment(
    const AssignmentArrays& given) const {
  const auto& [keys, values, counts, slots, first_slot, biased] = given;
  const Shape needed = keys.result_shape();
  const auto check = [&](absl::string_view name, const Shape& shape,
                         bool has_rows) {
    if (has_rows ? shape.empty() || WithoutLastAxis(shape) != needed
                 : shape != needed)
      Refuse(name, " has shape ", ShapeText(shape), ", but must have one ",
             has_rows ? "row" : "number", " for each of keys, of shape ",
             ShapeText(needed),
             has_rows ? ". The rows are its last axis." : ".");
  };
  ViewedKeys checked = ReadKeys(keys, "keys");
  ReadRows(values, "values", biased);
  check("values", values.shape, true);
  Assignment assignment = {checked.span(), values.values,          {}, {},
                           first_slot,     biased && options_.bias};
  if (counts) {
    check("counts", counts->shape, false);
    assignment.counts = counts->values;
  }
  if (slots) {
    check("slots", slots->shape, true);
    assignment.state = slots->values;
  }
  return {assignment, std::move(checked)};
}

CheckedFeature Arguments::ReadFeature(const FeatureArrays& given) const {
  CheckedFeature checked;
  Feature& feature = checked.feature;
  feature.prefix = given.prefix;
  feature.combiner = given.combiner;
  feature.weighted_column = given.weighted_column;
  feature.columns.resize(given.columns.size());
  for (size_t c = 0; c < given.columns.size(); ++c) {
    const KeyArray& keys = given.columns[c];
    if (!feature.MakesKeys()) CheckKeyType(keys.type(), given.name);
    Column& column = feature.columns[c];
    column.type = keys.type();
    if (column.type == KeyType::kInt64) {
      column.integers = {static_cast<const int64_t*>(keys.data), keys.size};
    } else {
      checked.strings.push_back(ReadStrings(keys, given.name, "a key"));
      column.strings = checked.strings.back().span();
    }
    const Shape leading = DivideColumn(given, keys, column);
    if (c > 0 && leading != checked.leading)
      Refuse(given.name, " crosses batches of ", ElementCount(checked.leading),
             " and ", ElementCount(leading), " examples.");
    checked.leading = leading;
  }
  feature.bag_count = ElementCount(checked.leading);
  CheckRange("The number of lists", feature.bag_count, 0, kMaxBatch);
  if (!given.weights) return checked;
  const Shape needed = given.columns[given.weighted_column].result_shape();
  if (given.weights->shape != needed)
    Refuse("The weights of ", given.name, " have shape ",
           ShapeText(given.weights->shape), ", but its keys have ",
           ShapeText(needed), ".");
  feature.weights = given.weights->values;
  return checked;
}

}  // namespace carls
