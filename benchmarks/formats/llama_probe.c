// Writes llama.cpp's answers to standard output.
//   llama_probe logits FILE.gguf TOKEN ...   gives a row of float32 for each token.
//   llama_probe lora FILE.gguf ADAPTER.gguf TOKEN ...   does so with an adapter.
//   llama_probe tokens FILE.gguf TEXT ...    gives a line of ids for each text.
// It is compiled against llama.cpp's own header, because the layout of its structs often changes.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

static void log_errors(enum ggml_log_level level, const char* text, void* unused) {
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static int write_tokens(struct llama_model* model, int count, char** texts) {
  for (int i = 0; i < count; i++) {
    int length = strlen(texts[i]), most = length + 8;
    llama_token* ids = malloc(most * sizeof(llama_token));
    int made =
        llama_tokenize(llama_model_get_vocab(model), texts[i], length, ids, most, true, true);
    if (made < 0) return 1;
    for (int j = 0; j < made; j++) printf("%d ", ids[j]);
    putchar('\n');
    free(ids);
  }
  return 0;
}

static int write_logits(struct llama_model* model, const char* lora, int count, char** tokens) {
  struct llama_context_params running = llama_context_default_params();
  running.n_ctx = running.n_batch = running.n_ubatch = 256;
  running.n_threads = running.n_threads_batch = 1;
  running.type_k = running.type_v = GGML_TYPE_F32;
  running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  struct llama_context* context = llama_init_from_model(model, running);
  if (!context) return 1;
  if (lora) {
    struct llama_adapter_lora* adapter = llama_adapter_lora_init(model, lora);
    float scale = 1;
    if (!adapter || llama_set_adapters_lora(context, &adapter, 1, &scale)) return 1;
  }

  struct llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  for (int i = 0; i < batch.n_tokens; i++) {
    batch.token[i] = atoi(tokens[i]);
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

int main(int argc, char** argv) {
  llama_log_set(log_errors, NULL);
  llama_backend_init();
  struct llama_model_params loading = llama_model_default_params();
  loading.n_gpu_layers = 0;
  loading.vocab_only = strcmp(argv[1], "tokens") == 0;
  struct llama_model* model = llama_model_load_from_file(argv[2], loading);
  if (!model) return 1;
  if (loading.vocab_only) return write_tokens(model, argc - 3, argv + 3);
  if (strcmp(argv[1], "lora") == 0) return write_logits(model, argv[3], argc - 4, argv + 4);
  return write_logits(model, NULL, argc - 3, argv + 3);
}
