// The steps that read the cache: attention, its indexer, and recurrent layers.
#include <algorithm>
#include <cstring>

#include "program.h"
#include "walk.h"

namespace offload {
namespace {

void attend_to_cache(const Kernels& kernels, int threads, Attention& a, const CacheEntry& cache,
                     const MaskEntry* mask, Index window) {
  const Index queries = a.query.shape[2];
  const Index count = window ? std::min(window + queries - 1, cache.tokens) : cache.tokens;
  if (queries > 1) a.is_causal = true, a.lead = count - queries, a.window = window;
  const auto point = [&](View& view, char* first_new) {
    view.data = first_new - (count - queries) * view.strides[2], view.shape[2] = count;
  };
  const bool is_latent = !a.extra_keys.shape.empty();
  point(a.keys, cache.keys);
  point(a.values, is_latent ? cache.keys : cache.values);
  if (is_latent) point(a.extra_keys, cache.values);
  if (mask) {
    a.mask.data = mask->data - (count - 1) * mask->key_stride;
    a.mask.strides = {mask->batch_stride, mask->head_stride, 0, mask->key_stride};
  }
  attend(kernels, threads, a);
}

void narrow(View& view, int dim, const Stretch& rows) {
  view.data += rows.first * view.strides[dim], view.shape[dim] = rows.count;
}

char* within(char* state, const View& view) {
  return state + reinterpret_cast<uintptr_t>(view.data);
}

// Copies each row to the place after its own sequence's keys, or values.
class PackedAppend : public Step {
public:
  PackedAppend(const View& token, const View& rows, bool is_values, Stretches stretches,
               const CacheEntry* caches)
      : Step(small), is_values_(is_values), token_bytes_(token.strides[2]), stretches_(stretches),
        caches_(caches) {
    for (Index row = 0; row < rows.shape[2]; ++row) {
      View source = rows;
      narrow(source, 2, {row, 1, false});
      copies_.push_back(map_step(Function::copy, {token, source}, &target_));
    }
  }

  void run(const Kernels& kernels, int threads) override {
    for (Index i = 0; stretches_[i].count; ++i) {
      target_ = is_values_ ? caches_[i].values : caches_[i].keys;
      for (Index row = 0; row < stretches_[i].count; ++row, target_ += token_bytes_)
        copies_.at(stretches_[i].first + row)->run(kernels, threads);
    }
  }

private:
  const bool is_values_;
  const Index token_bytes_;
  const Stretches stretches_;
  const CacheEntry* const caches_;
  std::vector<Made> copies_;
  char* target_ = nullptr;
};

} // namespace

Made attention_step(Attention a, const CacheEntry* cache, const MaskEntry* mask, Index window) {
  return step_of(Step::attention, [=](const Kernels& kernels, int threads) mutable {
    attend_to_cache(kernels, threads, a, *cache, mask, window);
  });
}

Made extend_group_step(View states, View tail, View group, const IndexEntry* entry) {
  return step_of(Step::small, [=](const Kernels& kernels, int) {
    extend_group(kernels, states, tail, group, entry->counts);
  });
}

Made select_keys_step(View fresh, Selection selection, const IndexEntry* entry) {
  return step_of(Step::attention, [=](const Kernels& kernels, int threads) mutable {
    const Index size = selection.group_size;
    selection.counts = entry->counts;
    selection.keys.data = entry->keys;
    selection.keys.shape[1] = (entry->counts.tokens + size - 1) / size;
    store_index_keys(kernels, fresh, selection.keys, size, selection.counts);
    select_keys(kernels, threads, selection);
  });
}

Made recurrent_step(RecurrentCall call) {
  return step_of(Step::attention, [call = std::move(call)](const Kernels& kernels, int threads) {
    run_recurrent(kernels, threads, call);
  });
}

Made packed_append_step(View token, View rows, bool is_values, Stretches stretches,
                        const CacheEntry* caches) {
  return std::make_unique<PackedAppend>(token, rows, is_values, stretches, caches);
}

Made packed_attention_step(Attention whole, Index window, Stretches stretches,
                           const CacheEntry* caches) {
  return step_of(Step::attention, [=](const Kernels& kernels, int threads) {
    for (Index i = 0; stretches[i].count; ++i) {
      Attention own = whole;
      narrow(own.query, 2, stretches[i]);
      narrow(own.out, 2, stretches[i]);
      attend_to_cache(kernels, threads, own, caches[i], nullptr, window);
    }
  });
}

Made packed_recurrent_step(RecurrentCall whole, Index by_token, char* spare, Index state_bytes,
                           Stretches stretches, char* const* states) {
  return step_of(Step::attention, [=](const Kernels& kernels, int threads) {
    for (Index i = 0; stretches[i].count; ++i) {
      RecurrentCall own = whole;
      for (Index input = 0; input < by_token; ++input) narrow(own.inputs[input], 1, stretches[i]);
      narrow(own.out, 1, stretches[i]);
      own.state.data = within(states[i], whole.state);
      if (stretches[i].defers) {
        std::memcpy(spare, own.state.data, state_bytes);
        own.state.data = spare;
      }
      run_recurrent(kernels, threads, own);
    }
  });
}

Made packed_count_step(View counter, Index amount, Stretches stretches, char* const* states) {
  return step_of(Step::small, [=](const Kernels&, int) {
    for (Index i = 0; stretches[i].count; ++i) {
      const Run own{within(states[i], counter), counter.type, 0};
      if (!stretches[i].defers)
        set_integer(own, 0, integer_at(own, 0) + amount * stretches[i].count);
    }
  });
}

} // namespace offload
