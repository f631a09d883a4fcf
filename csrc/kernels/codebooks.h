// The tables of vectors that the IQ types index. The core holds no copy: its caller fills each
// before the first use of a type that needs it.
#pragma once

#include <string>

#include "format_kernels.h"

namespace offload {

enum class Book { iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s, count };

struct BookShape {
  const char* name;
  int entries, width; // an entry has `width` values
  int least, most;    // no value lies outside these
  int unit = 1;       // what the kernels count a difference of one as
};

constexpr BookShape kBookShapes[] = {{"IQ1_S", 2048, 8, -1, 1},  {"IQ1_M", 2048, 8, -1, 1, 8},
                                     {"IQ2_XXS", 256, 8, 0, 43}, {"IQ2_XS", 512, 8, 0, 43},
                                     {"IQ2_S", 1024, 8, 0, 43},  {"IQ3_XXS", 256, 4, 0, 62},
                                     {"IQ3_S", 512, 4, 0, 15}};

struct alignas(64) Codebook {
  uint8_t values[2048 * 8]; // counted from the shape's `least`
  // The same with each entry in 16 bits, as places in `levels`. The low byte has the even values
  // and the high byte the odd ones.
  uint16_t words[2048];
  uint8_t levels[16];
};

extern Codebook codebooks[int(Book::count)];

// Throws unless the values fit the codebook of that name.
void fill_codebook(const std::string& name, const int8_t* values, Index count);

} // namespace offload
