#include "codebooks.h"

#include <algorithm>
#include <set>
#include <stdexcept>

namespace offload {

Codebook codebooks[int(Book::count)];

void fill_codebook(const std::string& name, const int8_t* values, Index count) {
  const BookShape* shape = std::find_if(std::begin(kBookShapes), std::end(kBookShapes),
                                        [&](const BookShape& each) { return name == each.name; });
  if (shape == std::end(kBookShapes) || count != shape->entries * shape->width)
    throw std::invalid_argument("there is no " + name + " codebook of that size");
  const int bits = 16 / shape->width;
  const std::set<int> levels(values, values + count);
  if (*levels.begin() < shape->least || *levels.rbegin() > shape->most ||
      levels.size() > 1u << bits)
    throw std::invalid_argument("these are not the values of the " + name + " codebook");

  Codebook book = {};
  for (Index i = 0; i < count; ++i) {
    const int place = std::distance(levels.begin(), levels.find(values[i]));
    const int column = i % shape->width;
    book.values[i] = book.levels[place] = (values[i] - shape->least) * shape->unit;
    book.words[i / shape->width] |= place << (column % 2 * 8 + column / 2 * bits);
  }
  codebooks[shape - kBookShapes] = book;
}

} // namespace offload
