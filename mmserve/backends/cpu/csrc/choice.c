// Logits to tokens: bias, penalties, bans, masks, and then the best token or a sampled one, with its
// log-probability.
// It follows runtime/sampler.py, which is its oracle.
#include "internal.h"

// Searches sum or compare this many values at once, and look at single ones only in the run that has the
// answer.
#define RUN 256
// Added one by one to a sum near 1, more small probabilities than this would be lost to rounding.
#define LONG_RUN 1024

INLINE float penalise(const Choice *choice, int row, float score, float count, float in_prompt) {
    float factor = count + in_prompt > 0 ? choice->repetition_penalty[row] : 1;
    score = score > 0 ? score / factor : score * factor;
    return score - (count > 0 ? choice->presence_penalty[row] : 0) - count * choice->frequency_penalty[row];
}

static void adjust_scores(const Choice *choice, int place, const float *logits, float *restrict scores) {
    int row = place / choice->width;
    int64_t state = choice->state_rows[row] * choice->vocab_size;
    const float *counts = choice->counts + state;
    const float *bias = choice->bias + state;
    const uint8_t *in_prompt = (const uint8_t *)choice->in_prompt + state;
    for (int token = 0; token < choice->vocab_size; token++)
        scores[token] = penalise(choice, row, logits[token] + bias[token], counts[token], in_prompt[token]);
    // A place has also seen the draft's tokens up to its own input, which the counts do not hold.
    int first_draft = row * choice->width + 1;
    for (int at = first_draft; at <= place; at++) {
        int64_t token = choice->inputs[at];
        float count = counts[token];
        for (int other = first_draft; other <= place; other++) count += choice->inputs[other] == token;
        scores[token] = penalise(choice, row, logits[token] + bias[token], count, in_prompt[token]);
    }
}

// A word at a time, which the compiler turns into masked vector moves.
static void apply_mask(int count, const uint8_t *mask, float *restrict scores) {
    for (int start = 0; start < count; start += 32) {
        uint32_t word;
        memcpy(&word, mask + start / 8, sizeof word);
        int length = min_int(32, count - start);
        for (int bit = 0; bit < length; bit++)
            scores[start + bit] = word >> bit & 1 ? scores[start + bit] : -INFINITY;
    }
}

// The first of the largest.
static int argmax(int count, const float *x) {
    float best = -INFINITY;
    int best_start = 0;
    for (int start = 0; start < count; start += RUN) {
        float largest = -INFINITY;
        int end = min_int(count, start + RUN);
#pragma omp simd reduction(max : largest)
        for (int i = start; i < end; i++) largest = x[i] > largest ? x[i] : largest;
        if (largest > best) {
            best = largest;
            best_start = start;
        }
    }
    while (x[best_start] < best) best_start++;
    return best_start;
}

typedef struct {
    float count;
    float mass;
} Measure;

// Of the weights that are above `low`.
static Measure measure_above(int count, const float *weights, float low) {
    float number = 0;
    float mass = 0;
#pragma omp simd reduction(+ : number, mass)
    for (int i = 0; i < count; i++) {
        number += weights[i] > low ? 1.0f : 0.0f;
        mass += weights[i] > low ? weights[i] : 0.0f;
    }
    return (Measure){.count = number, .mass = mass};
}

// Copies the weights that lie strictly between two bounds, and returns their number. `out` may be `weights`.
static int keep_between(int count, const float *weights, float low, float high, float *out) {
    int kept = 0;
    for (int i = 0; i < count; i++) {
        float weight = weights[i];
        out[kept] = weight;
        kept += (weight > low) & (weight < high);
    }
    return kept;
}

typedef enum { BY_COUNT, BY_MASS } Limit;

// The smallest weight such that those above it come to less than `budget`, or else the largest, which is 1.
// It is a quickselect, so nothing is sorted. It overwrites `weights`.
static float find_floor(int count, float *weights, Limit limit, float budget) {
    float floor = 1;
    while (count) {
        float pivot = weights[count / 2];
        Measure above = measure_above(count, weights, pivot);
        if ((limit == BY_COUNT ? above.count : above.mass) >= budget) {
            count = keep_between(count, weights, pivot, INFINITY, weights);
        } else {
            Measure taken = measure_above(count, weights, nextafterf(pivot, 0));
            floor = pivot;
            budget -= limit == BY_COUNT ? taken.count : taken.mass;
            count = budget > 0 ? keep_between(count, weights, 0, pivot, weights) : 0;
        }
    }
    return floor;
}

// The weight below which top-k, top-p or min-p drops a token. `candidates` is scratch space.
static float filter_floor(const Choice *choice, int row, const float *weights, float *candidates) {
    int size = choice->vocab_size;
    float top_k = choice->top_k[row];
    float floor = 0;
    if (top_k < size)
        floor = find_floor(keep_between(size, weights, 0, INFINITY, candidates), candidates, BY_COUNT, top_k);
    if (choice->top_p[row] < 1) {
        int count = keep_between(size, weights, nextafterf(floor, 0), INFINITY, candidates);
        // Tokens that tie with the k-th are kept, but only k count towards top-p.
        float mass = measure_above(count, candidates, 0).mass - fmaxf(count - top_k, 0) * floor;
        floor = find_floor(count, candidates, BY_MASS, choice->top_p[row] * mass);
    }
    return fmaxf(floor, choice->min_p[row]);
}

// Inverts the CDF in the vocabulary's order.
static int sample(const Choice *choice, int place, const float *scores, int best) {
    int row = place / choice->width;
    int size = choice->vocab_size;
    float *weights = choice->scratch + 2 * (int64_t)place * size;
    float peak = scores[best];
    float scale = LOG2_E / choice->temperature[row];
#pragma omp simd
    for (int token = 0; token < size; token++) weights[token] = power_of_2((scores[token] - peak) * scale);
    float low = nextafterf(filter_floor(choice, row, weights, weights + size), 0);
    double total = 0;
    for (int start = 0; start < size; start += RUN)
        total += measure_above(min_int(RUN, size - start), weights + start, low).mass;
    double left = choice->uniforms[place] * total;
    for (int start = 0; start < size; start += RUN) {
        int count = min_int(RUN, size - start);
        float mass = measure_above(count, weights + start, low).mass;
        if (mass <= left) {
            left -= mass;
            continue;
        }
        for (int token = start; token < start + count; token++)
            if (weights[token] > low && (left -= weights[token]) < 0) return token;
    }
    return best;  // rounding has left a sliver beyond the last token
}

static float log_sum_exp(int count, const float *logits, float peak) {
    double total = 0;
    for (int start = 0; start < count; start += LONG_RUN) {
        float sum = 0;
        int end = min_int(count, start + LONG_RUN);
#pragma omp simd reduction(+ : sum)
        for (int token = start; token < end; token++) sum += power_of_2((logits[token] - peak) * LOG2_E);
        total += sum;
    }
    return peak + log(total);
}

static void choose_place(const void *context, int place) {
    const Choice *choice = context;
    int size = choice->vocab_size;
    int64_t start = (int64_t)place * size;
    const float *logits = choice->logits + start;
    float *scores = choice->scores + start;
    float sum = 0;  // NaN or infinite if any logit is
    float peak = -INFINITY;
#pragma omp simd reduction(+ : sum) reduction(max : peak)
    for (int token = 0; token < size; token++) {
        sum += logits[token];
        peak = logits[token] > peak ? logits[token] : peak;
    }
    if (!isfinite(sum)) {
        choice->tokens[place] = NOT_A_NUMBER;
        return;
    }
    if (choice->adjust)
        adjust_scores(choice, place, logits, scores);
    else
        memcpy(scores, logits, size * sizeof(float));
    for (int i = 0; i < choice->num_bans; i++)
        if (choice->bans[i] >= start && choice->bans[i] < start + size)
            choice->scores[choice->bans[i]] = -INFINITY;
    if (choice->constrain) apply_mask(size, choice->masks + (int64_t)place * choice->mask_size, scores);
    int best = argmax(size, scores);
    bool samples = choice->temperature[place / choice->width] > 0 && isfinite(scores[best]);
    int token = choice->tokens[place] = samples ? sample(choice, place, scores, best) : best;
    choice->log_sums[place] = log_sum_exp(size, logits, peak);
    choice->logprobs[place] = logits[token] - choice->log_sums[place];
}

void choose(Team *team, const Choice *choice) {
    if (choice->adjust)
        for (int i = 0; i < choice->num_uncounted; i++) choice->counts[choice->uncounted[i]]++;
    parallel_for(team, choice->rows * choice->width, choose_place, choice);
}
