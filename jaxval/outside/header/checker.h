/* Test cases written by jaxval, and their checker. It is C99 and C++, and needs no library.
 * Everything is static and const: include it in one file, and call jaxval_self_test. */
#ifndef JAXVAL_CASES_H
#define JAXVAL_CASES_H

#include <stddef.h>
#include <stdint.h>

#define JAXVAL_FORMAT 1
/* An attribute, or an entry of one, that is None or absent. */
#define JAXVAL_NONE (-2147483647 - 1)

/* real multiplier = multiplier * 2^(shift - 31), so a positive shift is to the left. */
typedef struct {
    int32_t count; /* 0 if there is none */
    const int32_t *multiplier, *shift;
} jaxval_rescale;

typedef struct {
    const char *name, *dtype;
    int32_t rank;
    const int32_t *shape;
    int32_t size;     /* in elements */
    const void *data; /* in C order; NULL for an output */
    /* For codes, real = scale * (code - zero_point). There are so many of both, and else 0. */
    int32_t scales;
    const float *scale;
    const int32_t *zero_point;
    jaxval_rescale rescale;
} jaxval_tensor;

enum { JAXVAL_UNSIGNED, JAXVAL_SIGNED, JAXVAL_FLOAT, JAXVAL_BOOL };

/* Element i may lie from lowest[i] to highest[i], or in any other range with the index i.
 * The ends have the output's own type. -0 is below +0, and a range from NaN to NaN allows NaN. */
typedef struct {
    int32_t bytes, encoding; /* of one element */
    uint32_t largest;        /* a float whose bits, less the sign, are above this is NaN */
    const void *lowest, *highest;
    int32_t others;
    const int32_t *other_index; /* in ascending order */
    const void *other_lowest, *other_highest;
} jaxval_allowed;

typedef struct {
    const char *name, *text;
    int32_t count;           /* of its numbers, with nested tuples flattened */
    const int32_t *integers; /* NULL unless all are whole, and within int32 */
    const float *reals;
} jaxval_attribute;

/* What a pass is worth. Nonsense would pass an inconclusive case, and a decisive one suffices. */
enum { JAXVAL_IS_INCONCLUSIVE, JAXVAL_IS_CONCLUSIVE, JAXVAL_IS_DECISIVE };
/* How a case relates to the one before. A group is an operator in one dtype. */
enum { JAXVAL_NEW_GROUP, JAXVAL_NEW_CALL, JAXVAL_NEW_VALUES };

typedef struct {
    const char *id, *op, *dtype;
    int32_t attribute_count, input_count, output_count;
    const jaxval_attribute *attributes;
    const jaxval_tensor *inputs, *outputs;
    const jaxval_allowed *allowed; /* for each output */
    int32_t left_shift;            /* of the operands of add and sub */
    /* The lower and the upper limit of the activation, if any. NULL if it is no mere clamp. */
    const int32_t *clamp_codes; /* NULL also if the output holds no codes */
    const float *clamp_reals;
    int32_t worth, novelty;
} jaxval_case;

/* Attributes */

static inline int jaxval_equal(const char *a, const char *b) {
    while (*a && *a == *b) a++, b++;
    return *a == *b;
}

/* NULL if it is None or absent. */
static inline const jaxval_attribute *jaxval_find(const jaxval_case *c, const char *name) {
    for (int32_t i = 0; i < c->attribute_count; i++)
        if (jaxval_equal(c->attributes[i].name, name)) return &c->attributes[i];
    return NULL;
}

static inline int32_t jaxval_int(const jaxval_case *c, const char *name, int32_t entry) {
    const jaxval_attribute *found = jaxval_find(c, name);
    if (!found || !found->integers || entry < 0 || entry >= found->count) return JAXVAL_NONE;
    return found->integers[entry];
}

static inline int jaxval_is(const jaxval_case *c, const char *name, const char *text) {
    const jaxval_attribute *found = jaxval_find(c, name);
    return found && jaxval_equal(found->text, text);
}

/* Checking one output. It uses only integers, so no floating-point mode or flag can blind it. */

typedef struct {
    int32_t count, first; /* of the wrong elements; first is a flat index, or -1 */
} jaxval_mismatch;

/* A number that is ordered as the elements are. Every NaN has the same one, above all others. */
static inline uint32_t jaxval_key(const jaxval_allowed *type, const void *array, int32_t i) {
    union {
        unsigned char bytes[4];
        uint16_t half;
        uint32_t word;
    } element = {{0}};
    for (int32_t b = 0; b < type->bytes; b++)
        element.bytes[b] = ((const unsigned char *)array)[i * type->bytes + b];
    uint32_t bits = element.word, sign = (uint32_t)1 << (8 * type->bytes - 1);
    if (type->bytes < 4) bits = type->bytes == 2 ? element.half : element.bytes[0];
    if (type->encoding == JAXVAL_UNSIGNED) return bits;
    if (type->encoding == JAXVAL_SIGNED) return bits ^ sign;
    if (type->encoding == JAXVAL_BOOL) return bits != 0;
    uint32_t magnitude = bits & ~sign;
    if (magnitude > type->largest) return 0xffffffffu;
    return bits & sign ? sign - 1 - magnitude : sign + magnitude;
}

static inline jaxval_mismatch jaxval_check(const jaxval_case *c, int32_t output, const void *got) {
    const jaxval_allowed *a = &c->allowed[output];
    jaxval_mismatch wrong = {0, -1};
    for (int32_t i = 0, other = 0; i < c->outputs[output].size; i++) {
        uint32_t key = jaxval_key(a, got, i);
        int is_right = jaxval_key(a, a->lowest, i) <= key && key <= jaxval_key(a, a->highest, i);
        for (; other < a->others && a->other_index[other] == i; other++)
            is_right |= jaxval_key(a, a->other_lowest, other) <= key &&
                        key <= jaxval_key(a, a->other_highest, other);
        if (!is_right && !wrong.count++) wrong.first = i;
    }
    return wrong;
}

/* The cases */

@CASES@

/* Running them all */

enum { JAXVAL_PASSED, JAXVAL_INCONCLUSIVE, JAXVAL_DECLINED, JAXVAL_FAILED };
enum { JAXVAL_RIGHT, JAXVAL_WRONG, JAXVAL_UNJUDGED }; /* the exit statuses of jaxval judge */

typedef struct {
    int32_t status;
    const char *reason; /* of a failure */
    int32_t output;     /* the first that has failed */
    jaxval_mismatch wrong;
} jaxval_result;

typedef struct {
    int32_t verdict;
    int32_t cases[4]; /* by status */
} jaxval_summary;

/* Room for the outputs of any case, each between guards. */
typedef union {
    unsigned char bytes[JAXVAL_ARENA_BYTES];
    uint16_t halves[JAXVAL_ARENA_BYTES / 2];
    int32_t words[JAXVAL_ARENA_BYTES / 4];
    float reals[JAXVAL_ARENA_BYTES / 4];
    uint64_t aligned;
} jaxval_arena;

/* It returns 0 once it has written the outputs, and anything else to decline the case. */
typedef int (*jaxval_kernel)(const jaxval_case *c, void *const *outputs);
typedef void (*jaxval_listener)(const jaxval_case *c, const jaxval_result *result);

static inline int jaxval_is_untouched(const unsigned char *guard) {
    for (int32_t i = 0; i < JAXVAL_GUARD; i++)
        if (guard[i] != JAXVAL_POISON) return 0;
    return 1;
}

static inline void jaxval_run_case(const jaxval_case *c, jaxval_kernel kernel, jaxval_arena *arena,
                                   jaxval_result *result) {
    void *outputs[JAXVAL_MOST_OUTPUTS];
    int32_t end = 0;
    for (int32_t i = 0; i < c->output_count; i++) {
        outputs[i] = arena->bytes + end + JAXVAL_GUARD;
        end += (c->outputs[i].size * c->allowed[i].bytes + 7) / 8 * 8 + 2 * JAXVAL_GUARD;
    }
    /* Without volatile, a compiler would call memset. */
    while (end--) ((volatile unsigned char *)arena->bytes)[end] = JAXVAL_POISON;
    result->reason = "", result->output = 0, result->wrong.count = 0, result->wrong.first = -1;
    result->status = c->worth == JAXVAL_IS_INCONCLUSIVE ? JAXVAL_INCONCLUSIVE : JAXVAL_PASSED;
    if (kernel(c, outputs)) {
        result->status = JAXVAL_DECLINED;
        return;
    }
    for (int32_t i = 0; i < c->output_count; i++) {
        const unsigned char *got = (const unsigned char *)outputs[i];
        int is_contained = jaxval_is_untouched(got - JAXVAL_GUARD) &&
                           jaxval_is_untouched(got + c->outputs[i].size * c->allowed[i].bytes);
        result->wrong = jaxval_check(c, i, got);
        if (result->wrong.count || !is_contained) {
            result->status = JAXVAL_FAILED, result->output = i;
            result->reason = is_contained ? "wrong values" : "stray write";
            return;
        }
    }
}

/* A group's cases together are grounds for "right". If the kernel declines any of them, a tenth
 * must pass, and among those a decisive one. The listener may be NULL. It hears of each case while
 * the outputs are still in the arena. */
static inline void jaxval_self_test(jaxval_kernel kernel, jaxval_listener listener,
                                    jaxval_arena *arena, jaxval_summary *summary) {
    int32_t tried = 0, passed = 0, decisive = 0, declined = 0, has_grounds = 1, was_declined = 0;
    summary->cases[0] = summary->cases[1] = summary->cases[2] = summary->cases[3] = 0;
    for (int32_t i = 0; i < JAXVAL_CASE_COUNT; i++) {
        const jaxval_case *c = &jaxval_cases[i];
        jaxval_result result;
        jaxval_run_case(c, kernel, arena, &result);
        int32_t is_declined = result.status == JAXVAL_DECLINED;
        if (c->novelty == JAXVAL_NEW_VALUES && is_declined != was_declined &&
            result.status != JAXVAL_FAILED) {
            result.status = JAXVAL_FAILED;
            result.reason = "declined this case or the last for its values alone";
        }
        was_declined = is_declined;
        summary->cases[result.status]++, tried++, declined += is_declined;
        if (result.status == JAXVAL_PASSED) passed++, decisive |= c->worth == JAXVAL_IS_DECISIVE;
        if (i + 1 == JAXVAL_CASE_COUNT || c[1].novelty == JAXVAL_NEW_GROUP) {
            has_grounds &= !declined || (decisive && passed * JAXVAL_CASES_PER_PASS >= tried);
            tried = passed = decisive = declined = 0;
        }
        if (listener) listener(c, &result);
    }
    summary->verdict = has_grounds ? JAXVAL_RIGHT : JAXVAL_UNJUDGED;
    if (summary->cases[JAXVAL_FAILED]) summary->verdict = JAXVAL_WRONG;
}

#endif
