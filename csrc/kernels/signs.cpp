// RAM limits this loop on any instruction set, so there is one version of it.
#include "signs.h"

#include <algorithm>

#include "parallel.h"

namespace offload {
namespace {

constexpr Index kTaskElements = 1 << 15;
constexpr Index kWord = 64;

// SplitMix64's output at a place in its stream.
uint64_t draw(uint64_t key, Index place) {
  uint64_t word = key + (uint64_t(place) + 1) * 0x9E3779B97F4A7C15;
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
  word = (word ^ word >> 27) * 0x94D049BB133111EB;
  return word ^ word >> 31;
}

} // namespace

void add_signs(int threads, uint64_t key, Index first, float factor, float distance,
               const float* values, float* out, Index count) {
  float moves[256][8];
  for (int byte = 0; byte < 256; ++byte)
    for (int bit = 0; bit < 8; ++bit) moves[byte][bit] = byte >> bit & 1 ? distance : -distance;
  parallel_for((count + kTaskElements - 1) / kTaskElements, threads, [&](Index task) {
    const Index end = std::min(count, (task + 1) * kTaskElements);
    const float scale = factor;
    for (Index at = task * kTaskElements; at < end;) {
      uint64_t word = draw(key, (first + at) / kWord);
      const Index skipped = (first + at) % kWord, length = std::min(kWord - skipped, end - at);
      if (length == kWord) {
        for (Index i = at; i < at + kWord; i += 8, word >>= 8) {
          float moved[8]; // so that the compiler need not fear an overlap
          for (int j = 0; j < 8; ++j) moved[j] = scale * values[i + j] + moves[word & 255][j];
          std::copy_n(moved, 8, out + i);
        }
      } else {
        for (Index j = 0; j < length; ++j)
          out[at + j] = scale * values[at + j] + moves[word >> (skipped + j) & 1][0];
      }
      at += length;
    }
  });
}

} // namespace offload
