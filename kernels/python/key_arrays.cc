#include "kernels/python/key_arrays.h"

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace carls {
namespace {

bool IsMissing(PyObject* value) {
  if (PyIndex_Check(value)) return false;
  // NumPy's narrow floats are not Python's.
  if (PyNumber_Check(value)) {
    const double number = PyFloat_AsDouble(value);
    PyErr_Clear();
    return std::isnan(number);
  }
  // pandas.NA is told by name, so that pandas need not be installed.
  return value == Py_None || absl::EndsWith(Py_TYPE(value)->tp_name, "NAType");
}

[[noreturn]] void RefuseKey(absl::string_view name, py::handle value,
                            const char* expected) {
  const py::object error =
      py::module_::import("carls_lite._checks")
          .attr("wrong_type")(absl::StrCat("One of ", name), value, expected);
  py::set_error(PyExc_TypeError, error);
  throw py::error_already_set();
}

// An unsigned key keeps its bits.
int64_t IntegerKey(absl::string_view name, PyObject* value, int64_t padding) {
  if (IsMissing(value)) return padding;
  constexpr char kExpected[] = "an integer that fits in 64 bits";
  if (PyBool_Check(value) || !PyIndex_Check(value))
    RefuseKey(name, value, kExpected);
  const auto number = py::reinterpret_steal<py::object>(PyNumber_Index(value));
  if (!number) throw py::error_already_set();
  int overflow;
  const int64_t key = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (overflow == 0) return key;
  const int64_t bits = PyLong_AsUnsignedLongLong(number.ptr());
  if (PyErr_Occurred()) {
    PyErr_Clear();
    RefuseKey(name, value, kExpected);
  }
  if (bits == padding)
    throw py::value_error(absl::StrCat(
        name, " holds ", static_cast<uint64_t>(bits),
        ", whose bits are those of ", padding, ", the table's padding key."));
  return bits;
}

// The view lasts as long as `value` and `encoded` do.
Key StringKey(absl::string_view name, PyObject* value, Key padding,
              py::list& encoded) {
  if (PyUnicode_Check(value)) {
    Py_ssize_t size;
    if (const char* text = PyUnicode_AsUTF8AndSize(value, &size))
      return Key(text, size);
    // This is how JSON holds the bytes of a key that is not UTF-8.
    PyErr_Clear();
    const py::object bytes =
        py::handle(value).attr("encode")("utf-8", "surrogateescape");
    encoded.append(bytes);
    value = bytes.ptr();
  }
  if (PyBytes_Check(value))
    return Key(PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value));
  if (!IsMissing(value)) RefuseKey(name, value, "a string");
  return padding;
}

}  // namespace

OwnedKeys ReadKeyArray(absl::string_view name, const py::array& flat,
                       KeyType type, Key padding) {
  const size_t count = flat.size();
  Raise(CheckRange(absl::StrCat("The number of ", name), count, 0, kMaxBatch));
  const bool plain =
      type == KeyType::kInt64 && flat.dtype().equal(py::dtype::of<int64_t>());
  if (!(flat.flags() & py::array::c_style) ||
      (!plain && flat.dtype().kind() != 'O'))
    throw py::type_error(
        "Keys must come in a contiguous array of their type or of objects.");
  const auto objects = static_cast<PyObject* const*>(flat.data());
  std::vector<Key> keys(count);
  if (type == KeyType::kInt64) {
    Buffer<char> bytes(count * sizeof(int64_t));
    const auto integers = reinterpret_cast<int64_t*>(bytes.data());
    if (plain) std::memcpy(integers, flat.data(), bytes.size());
    for (size_t i = 0; i < count; ++i) {
      if (!plain)
        integers[i] = IntegerKey(name, objects[i], Int64Value(padding));
      keys[i] = Int64Key(integers[i]);
    }
    return OwnedKeys(std::move(bytes), std::move(keys));
  }
  py::list encoded;
  double bytes = 0;
  for (size_t i = 0; i < count; ++i) {
    constexpr size_t kAhead = 8;
    if (i + kAhead < count) __builtin_prefetch(objects[i + kAhead]);
    keys[i] = StringKey(name, objects[i], padding, encoded);
    bytes += keys[i].size();
    if (keys[i].size() > kMaxKeyBytes)
      Raise(CheckRange(absl::StrCat("The length of one of ", name),
                       keys[i].size(), 0, kMaxKeyBytes));
  }
  Raise(CheckMemory(bytes, name));
  return OwnedKeys(keys);
}

KeyResult::KeyResult(KeyType type, const std::vector<py::ssize_t>& shape)
    : array_(type == KeyType::kInt64 ? py::dtype::of<int64_t>()
                                     : py::dtype::of<PyObject*>(),
             shape),
      integers_(type == KeyType::kInt64
                    ? static_cast<int64_t*>(array_.mutable_data())
                    : nullptr),
      strings_(integers_ ? 0 : array_.size()) {}

KeySink KeyResult::sink() {
  if (integers_)
    return
        [this](size_t place, Key key) { integers_[place] = Int64Value(key); };
  return [this](size_t place, Key key) { strings_[place] = key; };
}

py::array KeyResult::Finish() {
  const auto objects = static_cast<PyObject**>(array_.mutable_data());
  // The queries of a batch find many of the same keys, which share an object.
  constexpr size_t kRemembered = 1 << 14;
  std::vector<py::handle> made(strings_.size() > kRemembered ? kRemembered : 0);
  for (size_t i = 0; i < strings_.size(); ++i) {
    py::handle unshared;
    py::handle& known =
        made.empty() ? unshared : made[Fingerprint(strings_[i]) % kRemembered];
    if (known && Key(PyBytes_AS_STRING(known.ptr()),
                     PyBytes_GET_SIZE(known.ptr())) == strings_[i]) {
      known.inc_ref();
    } else {
      known = py::bytes(strings_[i]).release();
    }
    Py_XSETREF(objects[i], known.ptr());
  }
  return array_;
}

}  // namespace carls
