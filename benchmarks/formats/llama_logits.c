// Writes llama.cpp's logits for a prompt to standard output, as float32 rows.
// Usage: llama_logits FILE.gguf TOKEN ...
// It is compiled against llama.cpp's own header, because the layout of its structs often changes.

#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

static void log_errors(enum ggml_log_level level, const char* text, void* unused) {
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int argc, char** argv) {
  llama_log_set(log_errors, NULL);
  llama_backend_init();
  struct llama_model_params loading = llama_model_default_params();
  loading.n_gpu_layers = 0;
  struct llama_model* model = llama_model_load_from_file(argv[1], loading);
  if (!model) return 1;

  struct llama_context_params running = llama_context_default_params();
  running.n_ctx = running.n_batch = running.n_ubatch = 256;
  running.n_threads = running.n_threads_batch = 1;
  running.type_k = running.type_v = GGML_TYPE_F32;
  running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  struct llama_context* context = llama_init_from_model(model, running);
  if (!context) return 1;

  struct llama_batch batch = llama_batch_init(argc - 2, 0, 1);
  batch.n_tokens = argc - 2;
  for (int i = 0; i < batch.n_tokens; i++) {
    batch.token[i] = atoi(argv[i + 2]);
    batch.pos[i] = i;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = 0;
    batch.logits[i] = 1;
  }
  if (llama_decode(context, batch)) return 1;

  int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (int i = 0; i < batch.n_tokens; i++) {
    fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, stdout);
  }
  return 0;
}
