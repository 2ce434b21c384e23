#pragma once

#include <charconv>
#include <cstdint>
#include <string>
#include <utility>

#include "kernels/base/random.h"
#include "kernels/model/keys.h"

namespace carls {

// Makes a table's key of a prefix and of one part or several, as
// docs/file-format.md defines it. Saved tables depend on the result.
class KeyMaker {
 public:
  KeyMaker(KeyType type, Key prefix, bool crossed)
      : type_(type), crossed_(crossed), start_(Fingerprint(prefix)) {
    if (prefix.empty()) return;
    AppendEscaped(prefix);
    text_ += ':';
    prefix_bytes_ = text_.size();
  }

  void Start() {
    text_.resize(prefix_bytes_);
    number_ = start_;
    first_ = true;
  }

  void Add(KeyType type, Key part) {
    const bool integer = type == KeyType::kInt64;
    if (type_ == KeyType::kInt64) {
      number_ = Random::Forked(number_,
                               integer ? Int64Value(part) : Fingerprint(part));
      return;
    }
    if (!std::exchange(first_, false)) text_ += '|';
    if (integer) {
      char digits[20];
      text_.append(
          digits,
          std::to_chars(digits, std::end(digits), Int64Value(part)).ptr);
    } else if (crossed_) {
      AppendEscaped(part);
    } else {
      text_.append(part);
    }
  }

  // Good until the next Start.
  Key key() const {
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
  const bool crossed_;
  const int64_t start_;
  size_t prefix_bytes_ = 0;
  bool first_ = true;
  std::string text_;
  int64_t number_ = 0;
};

}  // namespace carls
