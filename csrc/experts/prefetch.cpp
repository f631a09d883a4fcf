// The part of the cache that reads experts before their layer asks for them.
#include <utility>

#include "cache.h"

namespace offload {
namespace {

constexpr Index kPromptTokens = 16; // A pass of more tokens is too long for its routers to predict.
constexpr Index kPromptShare = 4;   // Its prefetches take at most this share of the slots.
constexpr double kLeastPromptChance = 0.5;

} // namespace

int ExpertCache::depth() const {
  const bool is_whole = slots_.placed() == Index(experts_.size());
  return is_whole || slots_.count <= 2 ? 0 : std::min(odds.depth(), mechanisms.most_depth);
}

void ExpertCache::predict(int depth, Index layer, const int64_t* indices, Index count) {
  const CachedLayer& later = layers_.at(layer);
  if (depth < 0 || depth >= kMostDepth) throw std::out_of_range("depth");
  std::vector<std::pair<Index, Index>> votes; // for each expert, in the order of its first mention
  for (const int64_t* index = indices; index < indices + count; ++index) {
    if (uint64_t(*index) >= uint64_t(later.count)) continue;
    const auto is_same = [&](const auto& each) { return each.first == later.first + *index; };
    const auto found = std::find_if(votes.begin(), votes.end(), is_same);
    if (found == votes.end()) votes.emplace_back(later.first + *index, 1);
    else ++found->second;
  }
  const auto has_more = [](const auto& a, const auto& b) { return a.second > b.second; };
  if (tokens_ > 1) std::stable_sort(votes.begin(), votes.end(), has_more);

  if (depth == 0) {
    odds.review(fetcher_.queue());
    for (const Index number : spared_) slots_.is_spared[number] = false;
    spared_.clear();
  }
  for (const auto& [number, _] : votes) slots_.is_spared[number] = true, spared_.push_back(number);
  slots_.reconsider();
  for (size_t rank = 0; rank < votes.size(); ++rank) {
    const Index number = votes[rank].first;
    if (usage_.is_in_vram[number] || is_prefetched_[number] || has(number)) continue;
    const int kind = Odds::kind_of(depth, tokens_, rank, votes[rank].second);
    open_[layer].push_back({number, kind});
    if (odds.pays(kind)) prefetch(number, window());
  }
  start_queued(kPredicted);
}

void ExpertCache::prefetch_next_layer() {
  while (!upcoming_.empty()) {
    const Index number = upcoming_.back();
    if (!is_prefetched_[number] && !has(number)) {
      if (!prefetch(number, most_upcoming_)) break;
      open_[upcoming_layer_].push_back({number, -1});
    }
    upcoming_.pop_back();
  }
  if (prefetched_ >= most_upcoming_) upcoming_.clear();
  start_queued(kPredicted);
}

// Returns false if `most` prefetches are open, or if no slot is free.
bool ExpertCache::prefetch(Index number, Index most) {
  if (prefetched_ >= std::min(most, slots_.count - 2)) return false;
  if (slots_.slot_of(number) == kNone && !take_slot(number, false)) return false;
  is_prefetched_[number] = slots_.is_held[number] = true;
  ++prefetched_;
  queue(number);
  return true;
}

void ExpertCache::close_prefetch(Index number) {
  if (!is_prefetched_[number]) return;
  is_prefetched_[number] = slots_.is_held[number] = false;
  --prefetched_;
}

// Compares the predictions with the router's choice. What the drive has not started on of a wrong
// one is left unread.
void ExpertCache::settle(Index layer) {
  right_.clear();
  for (const auto& [number, kind] : open_[layer]) {
    const bool is_right = tokens_of_[number - layers_[layer].first];
    if (kind >= 0) odds.note(kind, is_right);
    if (!is_prefetched_[number]) continue;
    close_prefetch(number);
    ++counts.prefetches, counts.right_prefetches += is_right;
    if (is_right) right_.push_back(number);
    if (is_right || !mechanisms.withdraws) continue;
    for (Index n = experts_[number].end_request - 1; n >= experts_[number].first_request; --n)
      if (tickets_[n] >= 0 && fetcher_.queue().withdraw(tickets_[n])) tickets_[n] = kUnread;
  }
  open_[layer].clear();
  std::sort(right_.begin(), right_.end());
}

// A prompt needs about as many of the next layer's experts as of this one's.
void ExpertCache::expect_next_layer() {
  const double share = double(needed_[layer_].size()) / layers_[layer_].count;
  const bool is_prompt = tokens_ > kPromptTokens && layer_ + 1 < Index(layers_.size());
  // Most drives keep up with a prompt anyway, and would only read experts that it does not need.
  const double stalled =
      fetcher_.stall_seconds - std::exchange(stall_before_, fetcher_.stall_seconds);
  const double computed =
      counts.kernel_seconds - std::exchange(kernels_before_, counts.kernel_seconds);
  is_behind_ =
      is_prompt && layer_ > 0 && (is_behind_ || stalled > mechanisms.prompt_stall * computed);
  if (!is_behind_ || !depth()) return;
  if (share < kLeastPromptChance || !odds.pays_at(share)) return;
  upcoming_layer_ = layer_ + 1, most_upcoming_ = slots_.count / kPromptShare;
  const CachedLayer& next = layers_[upcoming_layer_];
  for (Index number = next.first + next.count - 1; number >= next.first; --number)
    if (!usage_.is_in_vram[number] && !has(number)) upcoming_.push_back(number);
  const auto is_rarer = [&](Index a, Index b) { return usage_.totals[a] < usage_.totals[b]; };
  std::stable_sort(upcoming_.begin(), upcoming_.end(), is_rarer);
}

// A slot that is read ahead into hides a read in every layer, and one that is kept saves a single
// read in the whole pass. So these reads may take all but the slots that the layer itself needs.
void ExpertCache::expect_again(Index layer) {
  if (layer < 0 || layer >= Index(layers_.size())) return;
  const std::vector<Index>& needed = needed_[layer];
  if (layer > layer_ && needed.size() < kLeastPromptChance * layers_[layer].count) return;
  upcoming_layer_ = layer, most_upcoming_ = slots_.count - window();
  std::copy_if(needed.rbegin(), needed.rend(), std::back_inserter(upcoming_),
               [&](Index number) { return !usage_.is_in_vram[number] && !has(number); });
}

} // namespace offload
