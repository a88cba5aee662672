// A ViT's attention, in any precision, with a running softmax over blocks of keys.
//
// Queries lie along the lanes of a panel. So the softmax never reduces across lanes, and its weights come out
// as the next product's panel: keys times queries, and then each channel of the values times weights.
#include "internal.h"

enum { BLOCK_KEYS = 96 };  // a multiple of SPAN and of every TILE_ROWS
// The queries of one task, for all of which a block stays in the cache.
enum { TASK_QUERIES = 64, TASK_PANELS = TASK_QUERIES / PANEL };

// A weight is never negative, so in int8 it takes all 256 values of a byte.
enum { MAX_WEIGHT = 255, SOFTMAX_OFFSET = WEIGHT_OFFSET - 128 };

// What a block starts with. Its keys follow, and then its values, channel by channel.
typedef struct {
    float key_scales[BLOCK_KEYS];
    struct {
        float mean, scale;
    } channels[];
} Header;

typedef struct {
    const Segments *segments;
    int width;  // of a head, padded
    int64_t header_bytes, key_group_bytes, value_group_bytes, block_bytes;
    char *blocks;
} SegmentsCall;

// Each segment is cut into pieces of equal length for each head: blocks of keys, or the queries of a task.
typedef struct {
    int head;
    int first_token;
    int num_tokens;
    int segment_tokens;
    char *blocks;  // of its segment and head
} Piece;

static int count_pieces(const Segments *segments, int segment, int length) {
    return divide_up(segments->starts[segment + 1] - segments->starts[segment], length);
}

static int count_all_pieces(const Segments *segments, int length) {
    int count = 0;
    for (int segment = 0; segment < segments->count; segment++)
        count += count_pieces(segments, segment, length);
    return count * segments->heads;
}

// Neighbouring pieces have the same head, so that they find its blocks in the cache.
static Piece find_piece(const SegmentsCall *call, int index, int length) {
    const Segments *segments = call->segments;
    int64_t block = 0;
    int segment = 0;
    for (; index >= segments->heads * count_pieces(segments, segment, length); segment++) {
        index -= segments->heads * count_pieces(segments, segment, length);
        block += segments->heads * count_pieces(segments, segment, BLOCK_KEYS);
    }
    int per_head = count_pieces(segments, segment, length);
    Piece piece = {.head = index / per_head,
                   .first_token = segments->starts[segment] + index % per_head * length};
    piece.num_tokens = min_int(length, segments->starts[segment + 1] - piece.first_token);
    piece.segment_tokens = segments->starts[segment + 1] - segments->starts[segment];
    block += piece.head * count_pieces(segments, segment, BLOCK_KEYS);
    piece.blocks = call->blocks + block * call->block_bytes;
    return piece;
}

static int pad(Product product, int width) {
    return round_up(width, product == INT8_BY_INT8 ? SPAN : inputs_per_word(product));
}

static char *find_keys(const SegmentsCall *call, char *block, int key) {
    return block + call->header_bytes + key / TILE_ROWS * call->key_group_bytes;
}

static char *find_values(const SegmentsCall *call, char *block, int channel) {
    return find_keys(call, block, BLOCK_KEYS) + channel / TILE_ROWS * call->value_group_bytes;
}

// Copies a query or a key, as the product wants it before rounding.
static void prepare_head(const SegmentsCall *call, const float *x, float scale, float *out) {
    int head_dim = call->segments->head_dim;
    for (int i = 0; i < head_dim; i++) out[i] = x[i] * scale;
    for (int i = head_dim; i < call->width; i++) out[i] = 0;
    if (call->segments->product == INT8_BY_INT8) rotate_row(call->width, out, out);
}

// The mean of a block's values is weighed apart, exactly. So small weights that round to 0 lose little.
static float subtract_mean(int count, float *x) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < count; i++) sum += x[i];
    for (int i = 0; i < count; i++) x[i] -= sum / count;
    return sum / count;
}

static void pack_block(const void *context, int task) {
    const SegmentsCall *call = context;
    const Segments *segments = call->segments;
    int head_dim = segments->head_dim;
    Piece piece = find_piece(call, task, BLOCK_KEYS);
    char *block = call->blocks + task * call->block_bytes;
    Header *header = (Header *)block;
    _Alignas(64) float key[call->width];
    _Alignas(64) float channels[head_dim][BLOCK_KEYS];
    if (piece.num_tokens < BLOCK_KEYS) memset(channels, 0, sizeof channels);
    for (int at = 0; at < piece.num_tokens; at++) {
        prepare_head(call, find_head(segments->k, piece.first_token + at, piece.head, head_dim), 1, key);
        header->key_scales[at] = pack_inputs(segments->product, call->width, key, WEIGHT_OFFSET,
                                             find_keys(call, block, at), at % TILE_ROWS);
        const float *value = find_head(segments->v, piece.first_token + at, piece.head, head_dim);
        for (int channel = 0; channel < head_dim; channel++) channels[channel][at] = value[channel];
    }
    for (int channel = 0; channel < head_dim; channel++) {
        header->channels[channel].mean = subtract_mean(piece.num_tokens, channels[channel]);
        header->channels[channel].scale =
            pack_inputs(segments->product, pad(segments->product, piece.num_tokens), channels[channel],
                        SOFTMAX_OFFSET, find_values(call, block, channel), channel % TILE_ROWS);
    }
}

// The softmax of each query of a panel, over the keys so far.
typedef struct {
    _Alignas(64) float query_scales[PANEL];
    float peaks[PANEL];   // the score whose weight is 1
    float totals[PANEL];  // of the weights
    float decays[PANEL];  // by how much the last block shrank the earlier weights
    float units[PANEL];   // what a weight of the last block is worth
    float shares[PANEL];  // the last block's part of the totals
} Softmax;

// Turns a block's scores into weights of which the largest is 1, so that rounding leaves them all of their
// range.
INLINE void weigh_scores(Softmax *restrict softmax, int count, const float *restrict key_scales,
                         float (*restrict scores)[PANEL]) {
    float peaks[PANEL];
    float totals[PANEL] = {0};
    for (int i = 0; i < PANEL; i++) peaks[i] = -INFINITY;
    for (int key = 0; key < count; key++) {
#pragma omp simd
        for (int i = 0; i < PANEL; i++) {
            float score = scores[key][i] *= key_scales[key] * softmax->query_scales[i];
            peaks[i] = score > peaks[i] ? score : peaks[i];
        }
    }
    for (int key = 0; key < count; key++) {
#pragma omp simd
        for (int i = 0; i < PANEL; i++) totals[i] += scores[key][i] = power_of_2(scores[key][i] - peaks[i]);
    }
#pragma omp simd
    for (int i = 0; i < PANEL; i++) {
        float peak = peaks[i] > softmax->peaks[i] ? peaks[i] : softmax->peaks[i];
        softmax->decays[i] = power_of_2(softmax->peaks[i] - peak);
        softmax->units[i] = power_of_2(peaks[i] - peak);
        softmax->shares[i] = totals[i] * softmax->units[i];
        softmax->totals[i] = softmax->totals[i] * softmax->decays[i] + softmax->shares[i];
        softmax->peaks[i] = peak;
    }
}

INLINE void round_to_bytes(Softmax *restrict softmax, int count, float (*restrict weights)[PANEL],
                           uint32_t (*restrict panel)[PANEL]) {
    float longest[PANEL] = {0};  // of the vectors that are summed in 16 bits, squared
    for (int span = 0; ADDS_PAIRS && span < count; span += SPAN) {
        for (int first = span; first < span + 4; first += 2) {
#pragma omp simd
            for (int i = 0; i < PANEL; i++) {
                float squares = 0;
#pragma GCC unroll 8
                for (int word = 0; word < SPAN_WORDS; word++) {
                    float (*pair)[PANEL] = weights + first + 4 * word;
                    squares += pair[0][i] * pair[0][i] + pair[1][i] * pair[1][i];
                }
                longest[i] = squares > longest[i] ? squares : longest[i];
            }
        }
    }
    float steps[PANEL];
    for (int i = 0; i < PANEL; i++) {
        steps[i] = ADDS_PAIRS ? MAX_PANEL_NORM / sqrtf(longest[i]) : MAX_WEIGHT;
        softmax->units[i] /= steps[i];
    }
    for (int word = 0; word < count / 4; word++) {
#pragma omp simd
        for (int i = 0; i < PANEL; i++) {
            // ROUNDER's own bits are shifted out, but for those of the first byte.
            uint32_t bytes = -to_bits(ROUNDER) - (to_bits(ROUNDER) << 8);
#pragma GCC unroll 4
            for (int byte = 0; byte < 4; byte++)
                bytes += to_bits(weights[4 * word + byte][i] * steps[i] + ROUNDER) << 8 * byte;
            panel[word][i] = bytes ^ (uint8_t)SOFTMAX_OFFSET * 0x01010101u;
        }
    }
}

INLINE void round_to_halves(int count, float (*restrict weights)[PANEL], uint32_t (*restrict panel)[PANEL]) {
    for (int word = 0; word < count / 2; word++) {
#pragma omp simd
        for (int i = 0; i < PANEL; i++)
            panel[word][i] = to_half(weights[2 * word][i]) | (uint32_t)to_half(weights[2 * word + 1][i])
                                                                 << 16;
    }
}

// It is in the cache, and the rows that pass over it are read in order, so nothing is prefetched.
INLINE Panels cached_panel(const void *panel) { return (Panels){panel, .count = 1, .ahead = panel}; }

static void attend_block(const SegmentsCall *call, char *block, int count, const void *queries,
                         Softmax *restrict softmax, float (*restrict outputs)[PANEL]) {
    Product product = call->segments->product;
    int per_word = inputs_per_word(product);
    int head_dim = call->segments->head_dim;
    const Header *header = (const Header *)block;
    _Alignas(64) float scores[BLOCK_KEYS][PANEL];
    _Alignas(64) uint32_t rounded[BLOCK_KEYS / 2][PANEL];
    Panels panel = cached_panel(queries);
    int depth = call->width / per_word;
    for (int key = 0; key < count; key += TILE_ROWS)
        multiply_tile(product, min_int(TILE_ROWS, count - key), depth, find_keys(call, block, key), &panel,
                      (Tile *)scores[key]);
    weigh_scores(softmax, count, header->key_scales, scores);
    int padded = pad(product, count);
    if (padded > count) memset(scores[count], 0, (padded - count) * sizeof scores[0]);
    if (per_word == 4) round_to_bytes(softmax, padded, scores, rounded);
    if (per_word == 2) round_to_halves(padded, scores, rounded);
    panel = cached_panel(per_word == 1 ? (void *)scores : rounded);
    depth = padded / per_word;
    for (int first = 0; first < head_dim; first += TILE_ROWS) {
        Tile sums;
        int rows = min_int(TILE_ROWS, head_dim - first);
        multiply_tile(product, rows, depth, find_values(call, block, first), &panel, &sums);
        for (int row = 0; row < rows; row++) {
            float *out = outputs[first + row];
            float mean = header->channels[first + row].mean;
            float scale = header->channels[first + row].scale;
#pragma omp simd
            for (int i = 0; i < PANEL; i++)
                out[i] = out[i] * softmax->decays[i] + sums.at[row][i] * (softmax->units[i] * scale) +
                         softmax->shares[i] * mean;
        }
    }
}

static void attend_queries(const void *context, int task) {
    const SegmentsCall *call = context;
    const Segments *segments = call->segments;
    int head_dim = segments->head_dim;
    Piece piece = find_piece(call, task, TASK_QUERIES);
    int panels = divide_up(piece.num_tokens, PANEL);
    _Alignas(64) float query[call->width];
    _Alignas(64) uint32_t queries[panels][call->width][PANEL];
    _Alignas(64) float outputs[panels][head_dim][PANEL];
    Softmax softmax[TASK_PANELS] = {0};
    memset(outputs, 0, sizeof outputs);
    for (int at = 0; at < panels * PANEL; at++) {
        int token = piece.first_token + min_int(at, piece.num_tokens - 1);  // spare lanes repeat the last
        prepare_head(call, find_head(segments->q, token, piece.head, head_dim), segments->scale * LOG2_E,
                     query);
        softmax[at / PANEL].query_scales[at % PANEL] =
            pack_weights(segments->product, call->width, query, queries[at / PANEL], at % PANEL);
        softmax[at / PANEL].peaks[at % PANEL] = -INFINITY;
    }
    char *block = piece.blocks;
    for (int left = piece.segment_tokens; left > 0; left -= BLOCK_KEYS, block += call->block_bytes)
        for (int panel = 0; panel < panels; panel++)
            attend_block(call, block, min_int(left, BLOCK_KEYS), queries[panel], &softmax[panel],
                         outputs[panel]);
    Heads out = {.data = segments->out, .stride = segments->heads * head_dim};
    for (int at = 0; at < piece.num_tokens; at++) {
        float *head = find_head(out, piece.first_token + at, piece.head, head_dim);
        float scale = 1 / softmax[at / PANEL].totals[at % PANEL];
        for (int channel = 0; channel < head_dim; channel++)
            head[channel] = outputs[at / PANEL][channel][at % PANEL] * scale;
    }
}

static SegmentsCall lay_out(const Segments *segments, float *scratch) {
    SegmentsCall call = {.segments = segments, .blocks = (char *)scratch};
    call.width = pad(segments->product, segments->head_dim);
    call.header_bytes = round_up(sizeof(Header) + 2 * segments->head_dim * sizeof(float), CACHE_LINE);
    call.key_group_bytes = group_bytes(segments->product, call.width);
    call.value_group_bytes = group_bytes(segments->product, BLOCK_KEYS);
    call.block_bytes = call.header_bytes + BLOCK_KEYS / TILE_ROWS * call.key_group_bytes +
                       divide_up(segments->head_dim, TILE_ROWS) * call.value_group_bytes;
    return call;
}

int64_t mm_segments_scratch_floats(const Segments *segments) {
    return count_all_pieces(segments, BLOCK_KEYS) * lay_out(segments, NULL).block_bytes / sizeof(float);
}

static void attend_segments(Team *team, const void *context) {
    const SegmentsCall *call = context;
    parallel_for(team, count_all_pieces(call->segments, BLOCK_KEYS), pack_block, call);
    parallel_for(team, count_all_pieces(call->segments, TASK_QUERIES), attend_queries, call);
}

void mm_attend_segments(const Segments *segments, float *scratch) {
    SegmentsCall call = lay_out(segments, scratch);
    int64_t scores = 0;
    for (int segment = 0; segment < segments->count; segment++) {
        int64_t tokens = segments->starts[segment + 1] - segments->starts[segment];
        scores += tokens * tokens * segments->heads;
    }
    run_team(2 * scores * segments->head_dim, attend_segments, &call);
}
