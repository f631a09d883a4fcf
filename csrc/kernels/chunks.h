// Walks a row of quantized weights, a chunk at a time.
#pragma once

#include "bytes.h"
#include "listed_prefetch.h"

namespace offload {
namespace {

constexpr Index kPackedLeads[kFetchWays] = {2048, 4096, 4096, 8192}; // prefetch distances, in bytes

// Copies the blocks of a row's last `count` weights to the start of a chunk of zeros.
template <class F> inline const uint8_t* pad(const uint8_t* p, Index count, uint8_t* chunk) {
  std::memset(chunk, 0, F::chunk_bytes);
  std::memcpy(chunk, p, (count + F::block - 1) / F::block * F::block_bytes);
  return chunk;
}

// Calls action(chunk, index) for each chunk of a row. The last is padded with zeros,
// unless the action may see the blocks that follow.
template <class F, class Action>
inline void for_each_chunk(const char* row, Index count, Action action, bool sees_more = false) {
  const uint8_t* p = reinterpret_cast<const uint8_t*>(row);
  uint8_t padded[F::chunk_bytes];
  for (Index index = 0; count > 0; ++index, count -= kChunk, p += F::chunk_bytes) {
    if (F::block < kChunk && __builtin_expect(count < kChunk && !sees_more, 0))
      p = pad<F>(p, count, padded);
    action(p, index);
  }
}

// Calls action(chunk, prepared, index) for each chunk of a row. A codebook's indices are loaded
// into integer registers, which would wait for all the vector arithmetic that came before it. So
// several chunks are prepared at once.
template <class F, class Preparer = F, class Action>
inline void for_each_prepared(const char* row, Index count, Action action, bool sees_more = false) {
  if constexpr (F::has_codebook) {
    constexpr Index most = 8;
    const uint8_t* p = reinterpret_cast<const uint8_t*>(row);
    for (Index first = 0; first < count / kChunk; first += most) {
      const Index rest = count / kChunk - first, chunks = rest < most ? rest : most;
      typename F::Prepared prepared[most];
      ROLLED for (Index i = 0; i < chunks; ++i) prepared[i] =
          Preparer::prepare(p + i * F::chunk_bytes);
      ROLLED for (Index i = 0; i < chunks; ++i, p += F::chunk_bytes)
          action(p, prepared[i], first + i);
    }
  } else {
    for_each_chunk<F>(
        row, count, [&](const uint8_t* p, Index index) { action(p, p, index); }, sees_more);
  }
}

// Returns how many of the rows have a whole chunk of blocks after them. A dot product need not pad
// their last chunks, since it multiplies whatever lies beyond a row by zeros.
template <class F> inline Index rows_with_more(const Rows& w) {
  if (F::block == kChunk || !w.length) return 0;
  const Index bytes = (w.length + F::block - 1) / F::block * F::block_bytes;
  return w.stride == bytes ? w.count - (F::chunk_bytes + bytes - 1) / bytes : 0;
}

// The first two ways fetch into L1, and the others into L2, which lets more loads be in flight.
template <class F> inline void prefetch_after(const uint8_t* chunk, int way) {
  const uint8_t* ahead = chunk + kPackedLeads[way];
  asm volatile(""); // or GCC may find that this function has no effect, and drop its calls
  if (way >= 2) {
    UNROLL for (int byte = 0; byte < F::chunk_bytes; byte += 64) {
      __builtin_prefetch(ahead + byte, 0, 2);
    }
  } else {
    UNROLL for (int byte = 0; byte < F::chunk_bytes; byte += 64) {
      __builtin_prefetch(ahead + byte, 0, 3);
    }
  }
}

// Types of under four bits are bound by arithmetic, so their rows are just taken one at a time.
template <class F> constexpr bool kHasListedDot = F::chunk_bytes >= kChunk / 2;

// Calls action(r, chunk, index) for each chunk of the first kListedTogether rows. They
// advance side by side, at which scattered rows come fastest.
template <class F, class Action>
inline void for_each_listed_chunk(const char* const* rows, const Listed& w, Action action) {
  uint8_t padded[F::chunk_bytes];
  ListedPrefetcher ahead(rows, (w.length + F::block - 1) / F::block * F::block_bytes, w.way);
  for (Index index = 0, rest = w.length; rest > 0; ++index, rest -= kChunk) {
    const Index place = index * F::chunk_bytes;
    ahead.advance<F::chunk_bytes>(place);
    UNROLL for (int r = 0; r < kListedTogether; ++r) {
      const uint8_t* p = reinterpret_cast<const uint8_t*>(rows[r]) + place;
      if (F::block < kChunk && __builtin_expect(rest < kChunk, 0)) p = pad<F>(p, rest, padded);
      action(r, p, index);
    }
  }
}

} // namespace
} // namespace offload
