// Linear layers. The inputs are packed in groups of rows, and each tile's sums get their bias and activation
// while they are still in the cache.
#include "internal.h"

// A task's inputs should stay in the L2 cache while panel after panel passes over them.
#define INPUT_BLOCK_BYTES (384 << 10)
// Large enough that claiming a task costs little and weights stream, and small enough to balance the threads.
#define TASK_WEIGHT_BYTES (96 << 10)
// Several panels each advance more slowly, and so need less than PREFETCH_BYTES.
#define MIN_PREFETCH_BYTES 1024

// What a row's sums are finished with.
typedef struct {
    float scale;
    float excess;  // that the offset of int8 weights has added
} Row;

typedef struct {
    const Linear *layer;
    int rows;
    const float *x;
    float *out;
    int groups;
    int group_rows;
    int64_t group_bytes;
    char *packed;
    Row *packed_rows;
    int groups_per_task;
    int panels_per_task;
    int panel_tasks;
    int panels_at_once;
} LinearCall;

static bool has_int8_weights(Product product) {
    return product == INT8_BY_FLOAT32 || product == INT8_BY_INT8;
}

static Row pack_row(const Linear *layer, const float *x, void *group, int row) {
    int width = layer->padded_inputs;
    _Alignas(64) float padded[width];
    float sum = 0;
    if (width > layer->inputs) {
        memcpy(padded, x, layer->inputs * sizeof(float));
        memset(padded + layer->inputs, 0, (width - layer->inputs) * sizeof(float));
        x = padded;
    }
    if (has_int8_weights(layer->product)) {
        rotate_row(width, x, padded);
        x = padded;
    }
    if (layer->product == INT8_BY_FLOAT32) {
#pragma omp simd reduction(+ : sum)
        for (int i = 0; i < width; i++) sum += x[i];
    }
    return (Row){pack_inputs(layer->product, width, x, WEIGHT_OFFSET, group, row), WEIGHT_OFFSET * sum};
}

static int count_rows(const LinearCall *call, int group) {
    return min_int(call->group_rows, call->rows - group * call->group_rows);
}

static void pack_group(const void *context, int group) {
    const LinearCall *call = context;
    for (int row = 0; row < count_rows(call, group); row++) {
        int64_t at = group * call->group_rows + row;
        call->packed_rows[at] = pack_row(call->layer, call->x + at * call->layer->inputs,
                                         call->packed + group * call->group_bytes, row);
    }
}

static void finish_tile(const LinearCall *call, int first_row, int rows, int column,
                        float (*restrict sums)[PANEL]) {
    const Linear *layer = call->layer;
    const float *bias = layer->bias + column;
    _Alignas(64) float scales[PANEL];
    for (int i = 0; i < PANEL; i++) scales[i] = 1;
    if (layer->scales) memcpy(scales, layer->scales + column, sizeof scales);
    for (int row = 0; row < rows; row++) {
        Row packed = call->packed_rows[first_row + row];
#pragma omp simd
        for (int i = 0; i < PANEL; i++)
            sums[row][i] = (sums[row][i] - packed.excess) * (packed.scale * scales[i]) + bias[i];
    }
    activate(layer->activation, rows * PANEL, (float *)sums);
    int columns = layer->outputs - column;
    for (int row = 0; row < rows; row++) {
        float *out = call->out + (int64_t)(first_row + row) * layer->outputs + column;
        if (columns >= PANEL)
            memcpy(out, sums[row], PANEL * sizeof(float));
        else
            memcpy(out, sums[row], columns * sizeof(float));
    }
}

// One pass over panels reads a little ahead of itself. Several passes each fetch their part of the next
// panel, so that memory is read all through the arithmetic.
static Panels find_panels(const LinearCall *call, int panel, int count, int pass, int passes) {
    const Linear *layer = call->layer;
    const char *first = layer->panels + panel * layer->panel_bytes;
    int step = word_bytes(layer->product);
    int64_t distance = max_int(PREFETCH_BYTES / count, MIN_PREFETCH_BYTES);
    if (passes > 1) {
        step = divide_up(step, passes);
        distance = layer->panel_bytes + layer->panel_bytes * pass / passes;
    }
    return (Panels){first, count, layer->panel_bytes, .ahead = first + distance, .ahead_step = step};
}

static void multiply_block(const void *context, int task) {
    const LinearCall *call = context;
    const Linear *layer = call->layer;
    int depth = layer->padded_inputs / inputs_per_word(layer->product);
    int first_panel = task % call->panel_tasks * call->panels_per_task;
    int end_panel = min_int(first_panel + call->panels_per_task, divide_up(layer->outputs, PANEL));
    int first_group = task / call->panel_tasks * call->groups_per_task;
    int groups = min_int(call->groups_per_task, call->groups - first_group);
    for (int panel = first_panel; panel < end_panel; panel += call->panels_at_once) {
        int count = min_int(call->panels_at_once, end_panel - panel);
        for (int group = first_group; group < first_group + groups; group++) {
            Tile sums;
            int rows = count_rows(call, group);
            Panels panels = find_panels(call, panel, count, group - first_group, groups);
            multiply_tile(layer->product, rows, depth, call->packed + group * call->group_bytes, &panels,
                          &sums);
            for (int i = 0; i < count; i++)
                finish_tile(call, group * call->group_rows, rows, (panel + i) * PANEL, sums.at + i * rows);
        }
    }
}

// Few rows leave registers for the sums of several panels. The threads still get equal shares.
static int count_panels_at_once(Product product, int panels, int rows, int threads) {
    if (rows > TILE_ROWS || product == INT8_BY_INT8) return 1;
    int passes_per_thread = divide_up(panels, min_int(TILE_ROWS / rows, MAX_PANELS) * threads);
    return divide_up(panels, passes_per_thread * threads);
}

int64_t mm_scratch_floats(const Linear *layer, int rows) {
    int64_t packed = divide_up(rows, TILE_ROWS) * group_bytes(layer->product, layer->padded_inputs);
    return (packed + rows * sizeof(Row)) / sizeof(float);
}

void linear(Team *team, const Linear *layer, int rows, const float *x, float *out, float *scratch) {
    if (!rows) return;
    LinearCall call = {.layer = layer, .rows = rows, .x = x, .out = out, .packed = (char *)scratch};
    call.groups = divide_up(rows, TILE_ROWS);
    // Equal groups: a last one of a row or two would have too few sums to hide a multiply-add's latency.
    call.group_rows = divide_up(rows, call.groups);
    call.group_bytes = group_bytes(layer->product, layer->padded_inputs);
    call.packed_rows = (Row *)(call.packed + call.groups * call.group_bytes);
    call.groups_per_task = divide_up(INPUT_BLOCK_BYTES, call.group_bytes);
    int panels = divide_up(layer->outputs, PANEL);
    call.panels_at_once = count_panels_at_once(layer->product, panels, rows, team_size(team));
    call.panels_per_task =
        call.panels_at_once * divide_up(TASK_WEIGHT_BYTES, call.panels_at_once * layer->panel_bytes);
    call.panel_tasks = divide_up(panels, call.panels_per_task);
    parallel_for(team, call.groups, pack_group, &call);
    parallel_for(team, divide_up(call.groups, call.groups_per_task) * call.panel_tasks, multiply_block,
                 &call);
}

static void run_linear(Team *team, const void *context) {
    const LinearCall *call = context;
    linear(team, call->layer, call->rows, call->x, call->out, (float *)call->packed);
}

void mm_linear(const Linear *layer, int rows, const float *x, float *out, float *scratch) {
    LinearCall call = {.layer = layer, .rows = rows, .x = x, .out = out, .packed = (char *)scratch};
    run_team((int64_t)rows * layer->inputs * layer->outputs, run_linear, &call);
}
