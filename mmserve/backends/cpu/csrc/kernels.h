// The library's interface. Python reads this file through cffi, so it has no includes and no conditionals.
// No kernel allocates: the caller owns every buffer. Activations are float32, in row-major order.

#define BLOCK_SIZE 128   // tokens in a block of the KV cache
#define SPAN 32          // an int8 layer's inputs are padded to a multiple of this
#define NOT_A_NUMBER -1  // stands for the token where the logits are not finite

// What this build was compiled for.

typedef struct {
    bool is_supported;                         // by this CPU; if not, no other function may be called
    bool has_int8, has_bfloat16, has_float16;  // products
    int weight_offset;                         // what is added to an int8 weight in a panel
    int panel;                                 // outputs that one tile computes
} Features;

Features mm_features(void);

// For all kernels from now on, the caller's among them. Returns how many there are, if the system allows
// fewer.
int mm_set_threads(int count);

// Matrix products.

// How weights are stored, and what they are multiplied by. layers.py has each one's layout.
typedef enum {
    FLOAT32_BY_FLOAT32,
    BFLOAT16_BY_FLOAT32,
    FLOAT16_BY_FLOAT32,
    INT8_BY_FLOAT32,
    BFLOAT16_BY_BFLOAT16,
    FLOAT16_BY_FLOAT16,
    INT8_BY_INT8,
} Product;

typedef enum { NO_ACTIVATION, GELU, GELU_TANH, QUICK_GELU } Activation;

typedef struct {
    Product product;
    Activation activation;
    int inputs;
    int padded_inputs;
    int outputs;
    int64_t panel_bytes;
    const char *panels;
    // Each is [outputs], padded to whole panels.
    const float *bias;
    const float *scales;  // only for int8
} Linear;

int64_t mm_scratch_floats(const Linear *layer, int rows);
// x: [rows, inputs]; out: [rows, outputs].
void mm_linear(const Linear *layer, int rows, const float *x, float *out, float *scratch);
// Rotates rows as an int8 product does its inputs, and rounds them as weights. x, out: [rows, width].
void mm_quantize(int rows, int width, const float *x, int8_t *out, float *scales);

// Work on single rows.

typedef struct {
    int width;
    float eps;
    const float *gain;
    const float *bias;  // LayerNorm has one, and RMSNorm has none
} Norm;

// Adds `residual` to x in place, unless it is NULL, and normalises the sum into `out`. All are [rows, width].
void mm_norm(const Norm *norm, int rows, float *x, const float *residual, float *out);
// gate_up: [rows, 2 * width]; out: [rows, width].
void mm_swiglu(int rows, int width, const float *gate_up, float *out);

// A decoder's attention. It stores k and v in pages, and then reads them from there.

typedef struct {
    float *data;     // [tokens, heads, head_dim]
    int64_t stride;  // from one token to the next
} Heads;

typedef struct {
    int heads;
    int kv_heads;
    int head_dim;
    float scale;
    int sequences;
    const int32_t *starts;  // [sequences + 1]: each sequence's first token, then the number of tokens
    Heads q, k, v;
    const float *turns;          // [tokens, head_dim / 2, 2]: RoPE's cos and sin. It rotates in place.
    const int32_t *slots;        // [tokens]: block * BLOCK_SIZE + offset
    const int32_t *last_keys;    // [tokens]: the index in its sequence of the last key that a token sees
    const int32_t *block_table;  // [sequences, table_width]
    int table_width;
    float *pages;  // a block holds one page for each KV head
    int64_t block_stride;
    float *out;  // [tokens, heads, head_dim]
} Attention;

int64_t mm_page_floats(int head_dim);
void mm_attend(const Attention *attention);

// A ViT's attention, in which each token sees its whole segment.

typedef struct {
    Product product;  // one whose two factors are of the same type
    int heads;
    int head_dim;
    float scale;
    int count;
    const int32_t *starts;  // [count + 1]: each segment's first token, then the number of tokens
    Heads q, k, v;
    float *out;  // [tokens, heads, head_dim]
} Segments;

int64_t mm_segments_scratch_floats(const Segments *segments);
void mm_attend_segments(const Segments *segments, float *scratch);

// Gated DeltaNet. The state is that of backends/recurrent.py, and the fields mean what they do there.

typedef struct {
    const float *conv;                     // [conv_size, conv_width]
    const float *decay_rates, *time_bias;  // each [value_heads]
    Norm norm;
} DeltaNet;

typedef struct {
    int key_heads, value_heads;
    int key_dim, value_dim;
    int conv_size;
    int max_width;
    int num_rows;  // of the cache, with the one for padding
    float *states, *pending, *windows;
    int32_t *num_folded;
    bool is_decode;
    int sequences;
    const int32_t *starts;   // [sequences + 1]: each sequence's first token, then the number of tokens
    const int64_t *rows;     // [sequences]
    const int32_t *indices;  // [tokens]: each token's index in its sequence
    int32_t *num_kept;       // [sequences]: of the pending tokens
    float *mixed;            // [tokens, conv_width]: scratch space
} Recurrence;

// Once for each step, before its layers. It fills `num_kept`.
void mm_begin_recurrence(const Recurrence *recurrence);
// It overwrites projected: [tokens, projected_width]. out: [tokens, value_width].
void mm_recur(const Recurrence *recurrence, int layer, const DeltaNet *weights, float *projected, float *out);

// The choice of token. The fields mean what they do in runtime/sampler.py.

typedef struct {
    int vocab_size;
    int rows;
    int width;
    bool adjust;
    bool constrain;
    const int64_t *inputs;      // [rows, width]: each row's last token, then its draft
    const int64_t *state_rows;  // [rows]: indices into `counts`, `bias` and `in_prompt`
    const float *repetition_penalty, *presence_penalty, *frequency_penalty;  // each [rows]
    const float *temperature, *top_k, *top_p, *min_p;                        // each [rows]
    const float *uniforms;                                                   // [rows, width]
    int num_uncounted;
    const int64_t *uncounted;
    int num_bans;
    const int64_t *bans;
    int mask_size;
    const uint8_t *masks;  // [rows * width, mask_size]
    float *counts;
    const float *bias;
    const bool *in_prompt;
    float *logits;    // [rows * width, vocab_size]
    float *scores;    // the same
    float *scratch;   // twice that
    int64_t *tokens;  // [rows * width], like the next two
    float *log_sums;
    float *logprobs;
} Choice;

// A whole decode step.

typedef enum { SELF_ATTENTION, GATED_SELF_ATTENTION, DELTA_NET } Mixer;

typedef struct {
    Mixer mixer;
    int index;  // among the layers of the mixer's cache
    Norm mixer_norm, mlp_norm;
    Norm q_norm, k_norm, out_norm, down_norm;  // each of width 0 where the model has none
    DeltaNet delta_net;
    Linear projection, out, gate_up, down;
} Layer;

typedef struct {
    Product table_format;  // one of the first three
    const void *table;     // [vocab_size, width]: the embeddings
    const float *rope_frequencies;
    int num_layers;
    const Layer *layers;
    Norm norm;
    Linear head;
} Decoder;

typedef struct {
    const Decoder *decoder;
    const int32_t *positions;  // [tokens]
    Attention attention;       // of the first layer, but for q, k, v, `turns` and `out`
    Recurrence recurrence;     // of no sequences where the model has no DeltaNet
    Choice choice;
    // Scratch space. The first three are [tokens, width].
    float *hidden, *residual, *normed;
    float *wide;    // for the mixer's projection, and for gate and up
    float *narrow;  // for what the next product reads of `wide`
    float *turns;
    float *scratch;
} Step;

void mm_decode(const Step *step);
