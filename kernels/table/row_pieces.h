#ifndef CARLS_KERNELS_TABLE_ROW_PIECES_H_
#define CARLS_KERNELS_TABLE_ROW_PIECES_H_

#include <cstddef>
#include <type_traits>
#include <vector>

namespace carls {

// Rows [begin, end) of an array with `width` floats a row, in as few pieces as
// they lie in.
template <class Piece, class RowStart>
std::vector<Piece> Pieces(size_t begin, size_t end, size_t width,
                          const RowStart& row_start) {
  std::vector<Piece> pieces;
  for (size_t row = begin, next; row < end && width > 0; row = next) {
    auto* start = row_start(row);
    for (next = row + 1;
         next < end && row_start(next) == start + (next - row) * width;)
      ++next;
    using Char = std::conditional_t<
        std::is_const_v<std::remove_pointer_t<decltype(start)>>, const char,
        char>;
    pieces.emplace_back(reinterpret_cast<Char*>(start),
                        (next - row) * width * sizeof(float));
  }
  return pieces;
}

}  // namespace carls

#endif  // CARLS_KERNELS_TABLE_ROW_PIECES_H_
