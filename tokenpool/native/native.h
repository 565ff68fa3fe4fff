// The entry points in src/lib.rs. None keeps a pointer for longer than it takes to reply.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
  WARMPATH_BAD_REQUEST = 1,
  WARMPATH_UNSUPPORTED = 2,
  WARMPATH_TEMPLATE = 3,
  WARMPATH_NO_TEMPLATE = 4,
  WARMPATH_TOKENIZER = 5,
};

// A reply owns its arrays, renderer, fast encoder and thread until warmpath_free. After a failure, text is the message.
typedef struct {
  uint32_t failure;
  bool pending;
  struct { uint8_t *data; size_t len, cap; } text;
  struct { uint32_t *data; size_t len, cap; } ids;
  struct { size_t *data; size_t len, cap; } ends, breaks;
  void *renderer;
  void *fast;
  void *thread;
  int32_t thread_id;
  size_t exact_bytes;
  size_t media;
  ptrdiff_t keep_tokens;
  uint8_t keep_side;
  bool add_special_tokens;
} warmpath_reply;

void warmpath_free(warmpath_reply reply);

// Fails if the bytes are no tokenizer.json.
warmpath_reply warmpath_check_tokenizer(const uint8_t *json, size_t len);

// Changes a tokenizer that nothing else is using: see encode::prepare. Gives its pipeline in text.
warmpath_reply warmpath_prepare_tokenizer(void *tokenizer, const uint8_t *options, size_t len);

// Gives a fast encoder, and in text a sample of the vocabulary.
warmpath_reply warmpath_new_fast(const void *tokenizer);

// Gives a thread and its id. A call that takes a thread runs there, or with NULL on the caller's.
// With a thread it returns a pending reply at once, and adds to the eventfd when it has ended.
warmpath_reply warmpath_new_thread(int eventfd);

// Gives the reply of the thread's call, or a pending one.
warmpath_reply warmpath_take_reply(void *thread);

// Encodes count texts that lie one after another, with fast if it is set and else with tokenizer.
// Gives ids, and in ends where each text's stop. fast may leave out the texts from any one on.
warmpath_reply warmpath_encode(void *thread, const void *tokenizer, const void *fast, const void *texts, size_t len,
                               const void *lengths, size_t count, bool add_special_tokens);

// Gives a renderer.
warmpath_reply warmpath_new_renderer(const uint8_t *settings, size_t len);

// Both give a prompt: text or ids, and the fields that describe them.
warmpath_reply warmpath_render_chat(void *thread, const void *renderer, uint8_t api, const void *body, size_t len);
warmpath_reply warmpath_read_completion(void *thread, const void *renderer, const void *body, size_t len);
