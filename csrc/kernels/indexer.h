// The indexer of sparse attention, which chooses the keys that each query attends to.
//
// It keeps one key for each group of tokens. Padding belongs to no group, so a token's group
// follows from its rank: the number of real tokens before it.
#pragma once

#include "view.h"

namespace offload {

// How many real tokens each sequence has before each place of the context, and after the last.
struct TokenCounts {
  const int64_t* data; // null if nothing is padding
  Index stride;        // elements
  Index tokens;        // the length of the context, with the new tokens

  Index before(Index batch, Index place) const {
    return data ? data[batch * stride + place] : place;
  }
  bool is_real(Index batch, Index place) const {
    return before(batch, place + 1) > before(batch, place);
  }
};

// A group's score is the sum over the heads of weight * max(0, query . key).
struct Selection {
  View query;   // [batch][queries][heads][size], for the last tokens of the context
  View weights; // [batch][queries][heads]; without data, they are all 1
  View keys;    // [batch][groups][size]; only those of complete groups are read
  View out;     // int32 [batch][queries][any]: places in rising order, and then -1
  TokenCounts counts;
  Index budget; // the most tokens in the groups that a query selects
  Index group_size;
  bool has_tail;     // the tokens of a query's own unfinished group are selected besides
  bool gives_groups; // `out` and `budget` count groups, and not tokens
};

// Selects the best of the groups that are complete at each query. Of equal ones it takes those that
// torch's topk takes from a score for each of `keys`, which depends on how many those are. A query
// that has no more groups than its budget scores none.
void select_keys(const Kernels& kernels, int threads, const Selection& selection);

// Adds the last token's `states`, [batch][width], to its unfinished group in `tail`, and copies
// that to `group`. Both are [batch][group size][width]. A full tail is then emptied to zeros.
void extend_group(const Kernels& kernels, const View& states, const View& tail, const View& group,
                  const TokenCounts& counts);

// Writes `fresh`, [batch][size], to `keys` as the key of the last token's group.
void store_index_keys(const Kernels& kernels, const View& fresh, const View& keys, Index group_size,
                      const TokenCounts& counts);

} // namespace offload
