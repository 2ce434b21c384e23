#include "kernels/python/numpy_arrays.h"

#include <sys/mman.h>
#include <unistd.h>
#include <cmath>

#include "absl/strings/match.h"
#include "kernels/base/threads.h"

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

// The queries of a batch find many of the same keys, which share an object.
py::array ObjectsOf(const std::vector<std::string>& strings,
                    const Shape& shape) {
  py::array array(py::dtype::of<PyObject*>(), shape);
  const auto objects = static_cast<PyObject**>(array.mutable_data());
  constexpr size_t kRemembered = 1 << 14;
  std::vector<py::handle> made(strings.size() > kRemembered ? kRemembered : 0);
  for (size_t i = 0; i < strings.size(); ++i) {
    py::handle unshared;
    py::handle& known =
        made.empty() ? unshared : made[Fingerprint(strings[i]) % kRemembered];
    if (known && Key(PyBytes_AS_STRING(known.ptr()),
                     PyBytes_GET_SIZE(known.ptr())) == strings[i]) {
      known.inc_ref();
    } else {
      known = py::bytes(strings[i]).release();
    }
    Py_XSETREF(objects[i], known.ptr());
  }
  return array;
}

}  // namespace

NumpyKeys::NumpyKeys(absl::string_view name, const Given& given, KeyType type,
                     Key padding) {
  const auto& [flat, sizes, splits] = given;
  const size_t count = flat.size();
  const Shape shape(sizes.begin(), sizes.end());
  const bool plain =
      type == KeyType::kInt64 && flat.dtype().equal(py::dtype::of<int64_t>());
  if (!(flat.flags() & py::array::c_style) ||
      (!plain && flat.dtype().kind() != 'O') ||
      (splits ? splits->empty() : ElementCount(shape) != flat.size()))
    throw py::type_error(
        "Keys must fill a contiguous array of their type or of objects.");
  const auto objects = static_cast<PyObject* const*>(flat.data());
  if (type == KeyType::kInt64) {
    integers_ = Buffer<int64_t>(count);
    if (plain) std::memcpy(integers_.data(), flat.data(), flat.nbytes());
    for (size_t i = 0; !plain && i < count; ++i)
      integers_[i] = IntegerKey(name, objects[i], Int64Value(padding));
    array_ = KeyArray::Of(integers_.span(), shape);
  } else {
    strings_ = Buffer<Key>(count);
    py::list encoded;
    double bytes = 0;
    for (size_t i = 0; i < count; ++i) {
      constexpr size_t kAhead = 8;
      if (i + kAhead < count) __builtin_prefetch(objects[i + kAhead]);
      strings_[i] = StringKey(name, objects[i], padding, encoded);
      bytes += strings_[i].size();
    }
    CheckMemory(bytes, name);
    bytes_ = Buffer<char>(bytes);
    char* next = bytes_.data();
    for (Key& key : strings_)
      next = CopyKey(std::exchange(key, Key(next, key.size())), next);
    array_ = KeyArray::OfStrings<Key>(strings_.span(), shape);
  }
  if (splits) array_.splits = splits_ = *splits;
}

void* NumpyResults::Allocate(int place, const Shape& shape,
                             const std::type_info& type,
                             size_t element_bytes) const {
  Result& result = results_.at(place);
  const size_t bytes = ElementCount(shape) * element_bytes;
  result.shape = shape;
  result.type = &type;
  result.data.reset(std::malloc(std::max<size_t>(bytes, 1)));
  if (!result.data) throw std::bad_alloc();
  if (bytes >= 2 * kHugePage) {  // As NumPy does for its own.
    const auto start = reinterpret_cast<uintptr_t>(result.data.get());
    const uintptr_t first = RoundUp(start, getpagesize());
    madvise(reinterpret_cast<void*>(first), start + bytes - first,
            MADV_HUGEPAGE);
  }
  return result.data.get();
}

KeySink NumpyResults::OutputKeys(int place, const Shape& shape) const {
  if (key_type_ == KeyType::kInt64)
    return [integers = Output<int64_t>(place, shape).data()](
               size_t i, Key key) { integers[i] = Int64Value(key); };
  CheckRoom(shape, KeyBytes());
  Result& result = results_.at(place);
  result.shape = shape;
  result.strings.resize(ElementCount(shape));
  return [&result](size_t i, Key key) { result.strings[i] = key; };
}

void NumpyResults::OutputTags(int place, Keys tags) const {
  Result& result = results_.at(place);
  result.shape = {static_cast<int64_t>(tags.size())};
  CheckRoom(result.shape, KeyBytes());
  result.strings.assign(tags.begin(), tags.end());
}

py::array NumpyResults::Take(int place) {
  auto& [shape, type, data, strings] = results_.at(place);
  if (type == nullptr) return ObjectsOf(strings, shape);
  const py::dtype dtype = *type == typeid(float)  ? py::dtype::of<float>()
                          : *type == typeid(bool) ? py::dtype::of<bool>()
                                                  : py::dtype::of<int64_t>();
  const py::capsule owner(data.get(), data.get_deleter());
  return py::array(dtype, shape, data.release(), owner);
}

}  // namespace carls
