#include "kernels/index/upkeep.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "kernels/base/memory.h"
#include "kernels/index/centres.h"
#include "kernels/simd/vectors.h"

namespace carls {
namespace {

// A row that turns so far is as good as new. Finding its cell costs far more
// than coding it, so after a smaller turn that is done with a chance in
// proportion.
constexpr float kFullTurn = 0.3;
// Bounds what one split costs for each of its rows.
constexpr size_t kMostChildren = 4096;

// With the root, a query's centres and its cells' rows grow alike. The least
// keeps what cells waste below 4 bytes a row.
size_t UsualCellRows(const Instant& rows) {
  return std::max<size_t>(4 * (rows.dim() + 32), std::sqrt(rows.size()) / 2);
}

// Moves rows of one band to their nearest cells.
void Reassign(Cells& cells, Band& band, absl::Span<const RowId> list,
              const Threads& threads) {
  const auto nearest = band.centres.Nearest(cells.rows(), list, threads);
  std::vector<RowId> moved;
  std::vector<uint32_t> numbers;
  for (size_t i = 0; i < list.size(); ++i) {
    if (cells.CellOf(list[i]).number == nearest[i]) continue;
    cells.Erase(moved.emplace_back(list[i]));
    numbers.push_back(nearest[i]);
  }
  cells.Add(band, moved, numbers, threads);
}

void Recentre(const Cells& cells, Cell& cell) {
  // About what rounding the centre and a query adds.
  constexpr double kLeastScatter = 2e-4;
  const size_t dim = cells.rows().dim();
  Band& band = *cell.band;
  const Buffer<float> mean(dim);
  band.reaches[cell.number] =
      WriteMeanDirection(cells.rows(), cells.RowsOf(cell), mean.data()) /
      band.unit;
  band.centres.Set(cell.number, mean.data());
  const double scatter = 1 - std::pow(simd::Norm(mean.data(), dim), 2);
  band.spreads[cell.number] = std::sqrt(std::max(scatter, kLeastScatter) / dim);
  cell.wear = 0;
}

void Dissolve(Cells& cells, Cell& cell, const Threads& threads) {
  Band& band = *cell.band;
  const std::vector<RowId> list = cells.Empty(cell);
  cells.DropCell(cell);
  cells.Add(band, list, band.centres.Nearest(cells.rows(), list, threads),
            threads);
}

bool IsTooLarge(const Cell& cell, size_t usual) {
  return cell.size > std::max<size_t>(2 * usual, cell.stubborn_below);
}

void Split(Cells& cells, Cell& cell, size_t usual, const Threads& threads) {
  Band& band = *cell.band;
  const std::vector<RowId> list = cells.Empty(cell);
  const Centres centres =
      FindCentres(cells.rows(), list,
                  std::min(list.size() / usual, kMostChildren), threads);
  std::vector<Cell*> children = {&cell};
  while (children.size() < centres.size())
    children.push_back(&cells.AddCell(band));
  for (size_t c = 0; c < children.size(); ++c)
    band.centres.Copy(centres, c, children[c]->number);

  // The rows of a cell that has grown slowly may by now be nearer to another.
  const bool among_all = list.size() < 3 * usual;
  std::vector<uint32_t> numbers =
      (among_all ? band.centres : centres).Nearest(cells.rows(), list, threads);
  for (size_t i = 0; !among_all && i < numbers.size(); ++i)
    numbers[i] = children[numbers[i]]->number;
  cells.Add(band, list, numbers, threads);
  for (Cell* child : children) {
    child->wear = INFINITY;
    // Equal rows cannot be divided.
    child->stubborn_below =
        child->size > 0.9 * list.size() ? 2 * child->size : 0;
    if (IsTooLarge(*child, usual)) Split(cells, *child, usual, threads);
  }
}

}  // namespace

double FollowChanges(Cells& cells, absl::Span<const RowId> changed,
                     Random& random, const Threads& threads) {
  const std::vector<Cells::Rewritten> results = cells.Rewrite(changed, threads);
  std::vector<RowId> homeless;
  std::map<Band::Level, std::vector<RowId>> turned;
  double change = 0;
  for (size_t i = 0; i < changed.size(); ++i) {
    Cell& cell = cells.CellOf(changed[i]);
    if (!cell.band->Holds(results[i].norm, results[i].bias, cells.frame())) {
      homeless.push_back(changed[i]);
      continue;
    }
    cell.band->Cover(cell, results[i].norm, results[i].bias);
    // A band of one cell does not measure its turns.
    const bool divided = cell.band->cells.size() > 1;
    const float share =
        divided ? std::min(results[i].turn / kFullTurn, 1.0f) : 0.25f;
    cell.wear += share;
    change += share;
    if (divided && random.Uniform() < share)
      turned[cell.band->level].push_back(changed[i]);
  }
  for (const auto& [level, list] : turned)
    Reassign(cells, cells.bands().at(level), list, threads);
  for (RowId row : homeless) cells.Erase(row);
  cells.Insert(homeless, threads);
  return change + homeless.size();
}

void SplitHugeCells(Cells& cells, const Threads& threads) {
  const size_t usual = UsualCellRows(cells.rows());
  for (auto& [level, band] : cells.bands()) {
    for (size_t c = band.cells.size(); c-- > 0;) {
      if (IsTooLarge(*band.cells[c], 16 * usual))
        Split(cells, *band.cells[c], usual, threads);
    }
  }
}

bool TendCells(Cells& cells, const Threads& threads) {
  const size_t usual = UsualCellRows(cells.rows());
  std::vector<Cell*> worn;
  bool finished = true;
  for (auto& [level, band] : cells.bands()) {
    for (size_t c = band.cells.size(); c-- > 0 && band.cells.size() > 1;) {
      if (band.cells[c]->size < usual / 8)
        Dissolve(cells, *band.cells[c], threads);
    }
    for (size_t c = band.cells.size(); c-- > 0;) {
      if (IsTooLarge(*band.cells[c], usual) &&
          (finished = !threads.IsCancelled()))
        Split(cells, *band.cells[c], usual, threads);
    }
    for (const std::unique_ptr<Cell>& cell : band.cells) {
      if (cell->wear > cell->size / 2) worn.push_back(cell.get());
    }
  }
  threads.For(worn.size(), Grain(usual * cells.rows().dim()),
              [&](size_t begin, size_t end) {
                for (size_t i = begin; i < end; ++i) Recentre(cells, *worn[i]);
              });
  return finished;
}

}  // namespace carls
