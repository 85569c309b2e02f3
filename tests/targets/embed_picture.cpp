// Writes the embeddings that llama.cpp's libmtmd gives a picture: embed_picture MODEL MMPROJ PICTURE TOKENS OUTPUT.
#include <cstdio>
#include <cstdlib>

#include "llama.h"
#include "mtmd-helper.h"
#include "mtmd.h"

int main(int, char** arguments) {
  ggml_backend_load_all();
  llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
  mtmd_context_params settings = mtmd_context_params_default();
  settings.warmup = false;
  settings.n_threads = 1;
  settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  settings.image_min_tokens = settings.image_max_tokens = atoi(arguments[4]);
  mtmd_context* context = model ? mtmd_init_from_file(arguments[2], model, settings) : nullptr;
  if (!context) return 1;
  const mtmd_bitmap* picture = mtmd_helper_bitmap_init_from_file(context, arguments[3]);
  mtmd_input_text text{mtmd_default_marker(), false, true};
  mtmd_input_chunks* chunks = mtmd_input_chunks_init();
  if (mtmd_tokenize(context, chunks, &text, &picture, 1)) return 2;
  for (size_t index = 0; index < mtmd_input_chunks_size(chunks); index++) {
    const mtmd_input_chunk* chunk = mtmd_input_chunks_get(chunks, index);
    if (mtmd_input_chunk_get_type(chunk) != MTMD_INPUT_CHUNK_TYPE_IMAGE) continue;
    if (mtmd_encode_chunk(context, chunk)) return 3;
    FILE* file = fopen(arguments[5], "wb");  // of several tiles, the last is the whole picture
    size_t count = mtmd_input_chunk_get_n_tokens(chunk) * llama_model_n_embd_inp(model);
    fwrite(mtmd_get_output_embd(context), sizeof(float), count, file);
    fclose(file);
  }
}
