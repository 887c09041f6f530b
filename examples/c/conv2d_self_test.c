/* An int8 convolution as a microcontroller has it, which tests itself.
 *
 *   jaxval export cases --header --op conv2d --dtype int8 --layout NHWC --opt-in per_channel
 *   cc -O2 -I cases conv2d_self_test.c -o self_test && ./self_test
 *
 * It also passes --pin arithmetic=litert, which allows one code for each element. Compile with
 * -DTRUNCATE, -DONE_MULTIPLIER, -DPAD_WITH_0 or -DOVERRUN for a faulty kernel, and watch it fail.
 */
#include <stdio.h>

#include "jaxval_cases.h"

#if JAXVAL_FORMAT != 1
#error "this program reads format 1 of jaxval_cases.h"
#endif

/* The kernel. It knows nothing of jaxval. Tensors are NHWC, and the weights HWIO. */

typedef struct {
    const int32_t *x_shape, *w_shape, *y_shape;
    int32_t stride[2], dilation[2], padding[2], groups;
    int32_t x_zero, w_zero, y_zero, lowest, highest;
    const int32_t *multiplier, *shift; /* for each output channel */
} Layer;

static int64_t clamp(int64_t value, int64_t lowest, int64_t highest) {
    return value < lowest ? lowest : value > highest ? highest : value;
}

static int64_t rescale(int32_t sum, int32_t multiplier, int32_t shift) {
    int32_t left = shift > 0 ? shift : 0, right = left - shift;
    int64_t shifted = clamp(sum * ((int64_t)1 << left), INT32_MIN, INT32_MAX);
    int64_t high = (shifted * multiplier + ((int64_t)1 << 30)) >> 31;
    int64_t half = ((int64_t)1 << right) >> 1;
#ifdef TRUNCATE
    half = 0;
#endif
    return high < 0 ? -((half - high) >> right) : (high + half) >> right;
}

static int32_t window_sum(const Layer *l, const int8_t *image, const int8_t *w, int32_t top,
                          int32_t left, int32_t filter) {
    int32_t height = l->x_shape[1], width = l->x_shape[2], channels = l->x_shape[3];
    int32_t depth = l->w_shape[2], filters = l->w_shape[3], sum = 0;
    int32_t first = filter / (filters / l->groups) * depth, padding = l->x_zero;
#ifdef PAD_WITH_0
    padding = 0;
#endif
    for (int32_t tap = 0; tap < l->w_shape[0] * l->w_shape[1]; tap++) {
        int32_t row = top + tap / l->w_shape[1] * l->dilation[0];
        int32_t column = left + tap % l->w_shape[1] * l->dilation[1];
        int is_inside = row >= 0 && row < height && column >= 0 && column < width;
        for (int32_t i = 0; i < depth; i++) {
            int32_t at = (row * width + column) * channels + first + i;
            int32_t code = is_inside ? image[at] : padding;
            sum += (code - l->x_zero) * (w[(tap * depth + i) * filters + filter] - l->w_zero);
        }
    }
    return sum;
}

static void convolve(const Layer *l, const int8_t *x, const int8_t *w, const int32_t *bias,
                     int8_t *y) {
    for (int32_t n = 0; n < l->y_shape[0]; n++, x += l->x_shape[1] * l->x_shape[2] * l->x_shape[3])
        for (int32_t cell = 0; cell < l->y_shape[1] * l->y_shape[2]; cell++)
            for (int32_t filter = 0; filter < l->y_shape[3]; filter++) {
                int32_t top = cell / l->y_shape[2] * l->stride[0] - l->padding[0];
                int32_t left = cell % l->y_shape[2] * l->stride[1] - l->padding[1];
                int32_t sum = window_sum(l, x, w, top, left, filter) + (bias ? bias[filter] : 0);
                int32_t channel = filter;
#ifdef ONE_MULTIPLIER
                channel = 0;
#endif
                int64_t steps = rescale(sum, l->multiplier[channel], l->shift[channel]);
                *y++ = (int8_t)clamp(steps + l->y_zero, l->lowest, l->highest);
            }
#ifdef OVERRUN
    *y = 0;
#endif
}

/* The lines that connect it to jaxval. */

static int kernel(const jaxval_case *c, void *const *outputs) {
    int is_ours = jaxval_equal(c->op, "conv2d") && jaxval_equal(c->dtype, "qasymm8_signed");
    if (!is_ours || !jaxval_is(c, "layout", "NHWC") || !c->clamp_codes) return JAXVAL_DECLINED;
    const jaxval_tensor *x = &c->inputs[0], *w = &c->inputs[1], *y = &c->outputs[0];
    const void *bias = c->input_count > 2 ? c->inputs[2].data : NULL;
    Layer layer = {
        x->shape, w->shape, y->shape,
        {jaxval_int(c, "stride", 0), jaxval_int(c, "stride", 1)},
        {jaxval_int(c, "dilation", 0), jaxval_int(c, "dilation", 1)},
        {jaxval_int(c, "padding", 0), jaxval_int(c, "padding", 2)}, /* top, bottom, left, right */
        jaxval_int(c, "groups", 0),
        x->zero_point[0], w->zero_point[0], y->zero_point[0], c->clamp_codes[0], c->clamp_codes[1],
        y->rescale.multiplier, y->rescale.shift,
    };
    convolve(&layer, (const int8_t *)x->data, (const int8_t *)w->data, (const int32_t *)bias,
             (int8_t *)outputs[0]);
    return 0;
}

static void print_failure(const jaxval_case *c, const jaxval_result *result) {
    if (result->status == JAXVAL_FAILED)
        printf("%s: %s: %ld wrong, first at %ld\n", c->id, result->reason,
               (long)result->wrong.count, (long)result->wrong.first);
}

int main(void) {
    static const char *const verdicts[] = {"right", "wrong", "unjudged"};
    static jaxval_arena arena;
    jaxval_summary summary;
    jaxval_self_test(kernel, print_failure, &arena, &summary);
    printf("left out:\n%s", JAXVAL_LEFT_OUT);
    printf("%ld passed, %ld inconclusive, %ld declined, %ld failed\nverdict: %s\n",
           (long)summary.cases[JAXVAL_PASSED], (long)summary.cases[JAXVAL_INCONCLUSIVE],
           (long)summary.cases[JAXVAL_DECLINED], (long)summary.cases[JAXVAL_FAILED],
           verdicts[summary.verdict]);
    return (int)summary.verdict;
}
