// Paged attention with a running softmax, so that scores never leave the L1 cache.
//
// A page holds one block of one KV head, as panels that `multiply_tile` reads in place:
// keys as [BLOCK_SIZE / PANEL][head_dim][PANEL], then values as [head_dim / PANEL][BLOCK_SIZE][PANEL].
// The heads that share a KV head count as further queries, so they read its pages once between them.
#include "internal.h"

enum { BLOCK_TILES = BLOCK_SIZE / PANEL };

int64_t mm_page_floats(int head_dim) { return BLOCK_SIZE * (head_dim + divide_up(head_dim, PANEL) * PANEL); }

static float *find_page(const Attention *attention, int block, int kv_head) {
    return attention->pages + block * attention->block_stride + kv_head * mm_page_floats(attention->head_dim);
}

// Channels come in rotary pairs: see `rotary_order`.
static void rotate_pairs(int head_dim, const float *restrict turns, float *restrict x) {
    for (int i = 0; i < head_dim; i += 2) {
        float first = x[i];
        x[i] = first * turns[i] - x[i + 1] * turns[i + 1];
        x[i + 1] = x[i + 1] * turns[i] + first * turns[i + 1];
    }
}

static void store_token(const Attention *attention, int token, int kv_head) {
    int head_dim = attention->head_dim;
    float *k = find_head(attention->k, token, kv_head, head_dim);
    float *v = find_head(attention->v, token, kv_head, head_dim);
    const float *turns = attention->turns + (int64_t)token * head_dim;
    int group = attention->heads / attention->kv_heads;
    rotate_pairs(head_dim, turns, k);
    for (int head = kv_head * group; head < (kv_head + 1) * group; head++)
        rotate_pairs(head_dim, turns, find_head(attention->q, token, head, head_dim));
    int offset = attention->slots[token] % BLOCK_SIZE;
    float *page = find_page(attention, attention->slots[token] / BLOCK_SIZE, kv_head);
    float *keys = page + offset / PANEL * head_dim * PANEL + offset % PANEL;
    float *values = page + BLOCK_SIZE * head_dim + offset * PANEL;
    for (int i = 0; i < head_dim; i++) keys[i * PANEL] = k[i];
    for (int i = 0; i < head_dim; i += PANEL)
        memcpy(values + i * BLOCK_SIZE, v + i, min_int(PANEL, head_dim - i) * sizeof(float));
}

// A task takes a panel's worth of tokens, because their keys share cache lines.
static void store_tokens(const void *context, int task) {
    const Attention *attention = context;
    int end = min_int(attention->starts[attention->sequences], (task + 1) * PANEL);
    for (int kv_head = 0; kv_head < attention->kv_heads; kv_head++)
        for (int token = task * PANEL; token < end; token++) store_token(attention, token, kv_head);
}

// One query's softmax over the keys so far.
typedef struct {
    float totals[PANEL];  // of the weights, by lane
    float peak;           // the score whose weight is 1
    float decay;          // by how much the last block shrank the earlier weights
    int num_keys;
} Softmax;

// Turns one row of a block's scores into weights. `visible` counts from the block's first key.
INLINE void weigh_scores(Softmax *softmax, Tile *scores, int num_tiles, int row, int visible) {
    for (int key = max_int(visible, 0); key < num_tiles * PANEL; key++)
        scores[key / PANEL].at[row][key % PANEL] = -INFINITY;
    float peaks[PANEL];
    for (int i = 0; i < PANEL; i++) peaks[i] = softmax->peak;
    for (int tile = 0; tile < num_tiles; tile++) {
#pragma omp simd
        for (int i = 0; i < PANEL; i++)
            peaks[i] = scores[tile].at[row][i] > peaks[i] ? scores[tile].at[row][i] : peaks[i];
    }
    // A new peak is rare after the first block, and testing for one is cheaper than finding it.
    int has_new_peak = 0;
    for (int i = 0; i < PANEL; i++) has_new_peak |= peaks[i] > softmax->peak;
    float peak = softmax->peak;
    softmax->decay = 1;
    if (has_new_peak) {
#pragma omp simd reduction(max : peak)
        for (int i = 0; i < PANEL; i++) peak = peaks[i] > peak ? peaks[i] : peak;
        softmax->decay = power_of_2(softmax->peak - peak);
        softmax->peak = peak;
    }
    float totals[PANEL];
    for (int i = 0; i < PANEL; i++) totals[i] = softmax->totals[i] * softmax->decay;
    for (int tile = 0; tile < num_tiles; tile++) {
#pragma omp simd
        for (int i = 0; i < PANEL; i++) {
            float weight = power_of_2(scores[tile].at[row][i] - peak);
            scores[tile].at[row][i] = weight;
            totals[i] += weight;
        }
    }
    memcpy(softmax->totals, totals, sizeof totals);
}

// Attends for `rows` queries of one sequence and KV head. Queries are numbered token by token, then by head.
static void attend_queries(const Attention *attention, int sequence, int kv_head, int first_query, int rows) {
    int head_dim = attention->head_dim;
    int group = attention->heads / attention->kv_heads;
    int head_tiles = divide_up(head_dim, PANEL);
    Tile queries[head_tiles];
    Tile outputs[head_tiles];
    Tile scores[BLOCK_TILES];
    Tile sums;
    Softmax softmax[TILE_ROWS];
    float *out[TILE_ROWS];
    int num_keys = 0;
    memset(outputs, 0, sizeof outputs);
    for (int row = 0; row < rows; row++) {
        int token = attention->starts[sequence] + (first_query + row) / group;
        int head = kv_head * group + (first_query + row) % group;
        const float *q = find_head(attention->q, token, head, head_dim);
        for (int start = 0; start < head_dim; start += PANEL)
            for (int i = 0; i < min_int(PANEL, head_dim - start); i++)
                queries[start / PANEL].at[row][i] = q[start + i] * (attention->scale * LOG2_E);
        out[row] = attention->out + ((int64_t)token * attention->heads + head) * head_dim;
        softmax[row] = (Softmax){.peak = -INFINITY, .num_keys = attention->last_keys[token] + 1};
        num_keys = max_int(num_keys, softmax[row].num_keys);
    }
    const int32_t *blocks = attention->block_table + (int64_t)sequence * attention->table_width;
    for (int start = 0; start < num_keys; start += BLOCK_SIZE) {
        const float *keys = find_page(attention, blocks[start / BLOCK_SIZE], kv_head);
        const float *values = keys + BLOCK_SIZE * head_dim;
        int count = min_int(BLOCK_SIZE, num_keys - start);
        int num_tiles = divide_up(count, PANEL);
        for (int tile = 0; tile < num_tiles; tile++) {
            Panels panel = one_panel(keys + tile * head_dim * PANEL);
            multiply_tile(FLOAT32_BY_FLOAT32, rows, head_dim, queries, &panel, &scores[tile]);
        }
        for (int row = 0; row < rows; row++)
            weigh_scores(&softmax[row], scores, num_tiles, row, softmax[row].num_keys - start);
        for (int tile = 0; tile < head_tiles; tile++) {
            Panels panel = one_panel(values + tile * BLOCK_SIZE * PANEL);
            multiply_tile(FLOAT32_BY_FLOAT32, rows, count, scores, &panel, &sums);
            for (int row = 0; row < rows; row++)
                for (int i = 0; i < PANEL; i++)
                    outputs[tile].at[row][i] =
                        outputs[tile].at[row][i] * softmax[row].decay + sums.at[row][i];
        }
    }
    for (int row = 0; row < rows; row++) {
        float total = 0;
#pragma omp simd reduction(+ : total)
        for (int i = 0; i < PANEL; i++) total += softmax[row].totals[i];
        for (int start = 0; start < head_dim; start += PANEL)
            for (int i = 0; i < min_int(PANEL, head_dim - start); i++)
                out[row][start + i] = outputs[start / PANEL].at[row][i] / total;
    }
}

static int count_queries(const Attention *attention, int sequence) {
    return (attention->starts[sequence + 1] - attention->starts[sequence]) *
           (attention->heads / attention->kv_heads);
}

static int count_tasks(const Attention *attention, int sequence) {
    return attention->kv_heads * divide_up(count_queries(attention, sequence), TILE_ROWS);
}

// Neighbouring tasks have the same KV head, so that they find its pages in the cache.
static void attend_tile(const void *context, int task) {
    const Attention *attention = context;
    int sequence = 0;
    while (task >= count_tasks(attention, sequence)) task -= count_tasks(attention, sequence++);
    int num_queries = count_queries(attention, sequence);
    int tiles = divide_up(num_queries, TILE_ROWS);
    int first_query = task % tiles * TILE_ROWS;
    attend_queries(attention, sequence, task / tiles, first_query,
                   min_int(TILE_ROWS, num_queries - first_query));
}

void attend(Team *team, const Attention *attention) {
    parallel_for(team, divide_up(attention->starts[attention->sequences], PANEL), store_tokens, attention);
    int tasks = 0;
    for (int sequence = 0; sequence < attention->sequences; sequence++)
        tasks += count_tasks(attention, sequence);
    parallel_for(team, tasks, attend_tile, attention);
}

int64_t attention_cost(const Attention *attention) {
    int64_t keys = 0;
    for (int token = 0; token < attention->starts[attention->sequences]; token++)
        keys += attention->last_keys[token];
    return 2 * keys * attention->heads * attention->head_dim;
}

static void run_attention(Team *team, const void *attention) { attend(team, attention); }

void mm_attend(const Attention *attention) { run_team(attention_cost(attention), run_attention, attention); }
