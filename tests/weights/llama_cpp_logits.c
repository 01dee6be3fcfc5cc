// Usage: llama_cpp_logits MODEL OUTPUT TOKEN...
// Writes llama.cpp's logits after each token as floats. An encoder gets all the tokens, and its decoder the first 20.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

static struct llama_batch batch_of(char **tokens, int count) {
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.token[i] = atoi(tokens[i]);
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = 1;
    }
    return batch;
}

int main(int argc, char **argv) {
    llama_backend_init();
    struct llama_model_params loading = llama_model_default_params();
    loading.n_gpu_layers = 0;
    struct llama_model *model = llama_model_load_from_file(argv[1], loading);
    if (!model) return 1;

    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = 256;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, settings);
    if (!context) return 1;

    int count = argc - 3;
    if (llama_model_has_encoder(model)) {
        if (llama_encode(context, batch_of(argv + 3, count))) return 1;
        count = 20;
    }
    if (llama_decode(context, batch_of(argv + 3, count))) return 1;

    FILE *output = fopen(argv[2], "wb");
    if (!output) return 1;
    size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int i = 0; i < count; i++) fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, output);
    return fclose(output);
}
