#include "key_ranges.h"

#include "parallel.h"

namespace offload {

constexpr float kHiding = -1e30f; // added to a score, it leaves nothing of it

SelectedKeys::SelectedKeys(const View& selected, Index batch, Index query)
    : begin(reinterpret_cast<const int32_t*>(selected.data + batch * selected.strides[0] +
                                             query * selected.strides[1])),
      end(std::partition_point(begin, begin + selected.shape[2],
                               [](int32_t key) { return key >= 0; })) {}

KeyRanges::KeyRanges(const Kernels& kernels, const Attention& attention)
    : kernels_(kernels), a_(attention), queries_(a_.query.shape[2]), keys_(a_.keys.shape[2]),
      mask_heads_(a_.mask.data && a_.mask.strides[1] ? a_.query.shape[1] : 1),
      key_ranges_(a_.query.shape[0] * mask_heads_ * queries_) {}

void KeyRanges::find(int threads) {
  parallel_for(key_ranges_.size(), a_.mask.data && queries_ > 1 ? threads : 1,
               [&](Index n) { key_ranges_[n] = find_key_range(n); });
}

KeyRange KeyRanges::find_key_range(Index n) const {
  const Index query = n % queries_, reach = query + 1 + a_.lead;
  if (a_.selected.data) {
    const auto [begin, end] = SelectedKeys(a_.selected, n / queries_, query);
    if (begin == end) return {0, 0, true};
    return {*begin, end[-1] + 1, end[-1] + 1 - *begin == end - begin};
  }
  const Index end = a_.is_causal ? std::clamp<Index>(reach, 0, keys_) : keys_;
  if (!a_.mask.data)
    return {a_.window ? std::clamp<Index>(reach - a_.window, 0, end) : 0, end, true};
  const Index head = n / queries_ % mask_heads_, batch = n / queries_ / mask_heads_;
  Index first = end, last = 0, plain = 0;
  float room[kMostKeys];
  for (Index start = 0; start < end; start += kMostKeys) {
    const Index count = std::min(kMostKeys, end - start);
    const float* mask =
        read_floats(kernels_, run_at(a_.mask, batch, head, query, start), count, room);
    int seen = 0, zeros = 0;
    for (Index i = 0; i < count; ++i) seen += is_seen(mask[i]), zeros += mask[i] == 0;
    plain += a_.is_additive ? zeros : seen;
    if (!seen) continue;
    Index low = 0, high = count;
    while (!is_seen(mask[low])) ++low;
    while (!is_seen(mask[high - 1])) --high;
    first = std::min(first, start + low), last = start + high;
  }
  // As in torch, a query with all keys hidden gives zeros, or their mean if the mask is added.
  if (!last) return {0, a_.is_additive ? end : 0, false};
  return {first, last, plain == last - first};
}

bool KeyRanges::is_seen(float mask) const {
  return a_.is_additive ? !(mask <= kHiding) : mask != 0;
}

void KeyRanges::hide(Index batch, Index head, Index query, Index start, Index count, float* scores,
                     Index stride) const {
  const KeyRange& key_range = of(batch, head, query);
  const Index low = std::clamp<Index>(key_range.first - start, 0, count);
  const Index high = std::clamp<Index>(key_range.last - start, low, count);
  for (Index i = 0; i < low; ++i) scores[i * stride] = kNever;
  for (Index i = high; i < count; ++i) scores[i * stride] = kNever;
  if (key_range.is_plain || low == high) return;
  if (a_.selected.data) {
    const auto [begin, end] = SelectedKeys(a_.selected, batch, query);
    float kept[kMostKeys];
    std::fill(kept + low, kept + high, kNever);
    for (auto key = std::lower_bound(begin, end, start); key < end && *key < start + high; ++key)
      kept[*key - start] = scores[(*key - start) * stride];
    for (Index i = low; i < high; ++i) scores[i * stride] = kept[i];
    return;
  }
  float room[kMostKeys];
  const float* mask =
      read_floats(kernels_, run_at(a_.mask, batch, head, query, start), count, room);
  for (Index i = low; i < high; ++i) {
    float& score = scores[i * stride];
    score = a_.is_additive ? score + mask[i] : mask[i] ? score : kNever;
  }
}

} // namespace offload
