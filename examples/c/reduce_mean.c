/* A reduce_mean kernel in C, and the few lines that connect it to jaxval.
 *
 *   jaxval export cases --op reduce_mean --dtype float32,bfloat16,qasymm8
 *   cc -O2 reduce_mean.c -lm -o reduce_mean && (cd cases && ../reduce_mean)
 *   jaxval judge cases
 *
 * Compile with -DTRUNCATE for a kernel that rounds its results down, or with -DOVERRUN for one that
 * writes past its output, and watch it fail.
 */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_AXES = 16, LONGEST_LINE = 1 << 16 };

#ifdef TRUNCATE
#define ROUND floor
#else
#define ROUND nearbyint
#endif

/* A line of cases.txt is words of the form key=value. */
static char line[LONGEST_LINE];

static void fail(const char *what, const char *name) {
    fprintf(stderr, "%s %s\n", what, name);
    exit(2);
}

static const char *value_of(const char *key) {
    char word[64];
    snprintf(word, sizeof word, " %s=", key);
    const char *found = strstr(line, word);
    if (!found) fail("the case has no", key);
    return found + strlen(word);
}

static int is(const char *key, const char *text) {
    const char *value = value_of(key);
    return strcspn(value, " \n") == strlen(text) && !strncmp(value, text, strlen(text));
}

static double number(const char *key) { return strtod(value_of(key), NULL); }

static int integers(const char *key, long *list) {
    char *next = (char *)value_of(key);
    int count = 0;
    while (*next != ' ' && *next != '\n' && count < MOST_AXES)
        list[count++] = strtol(next + (*next == ','), &next, 10);
    return count;
}

static FILE *open_file(const char *key, const char *mode) {
    char path[256];
    sscanf(value_of(key), "%255s", path);
    FILE *file = fopen(path, mode);
    if (!file) fail("cannot open", path);
    return file;
}

/* Elements, on a little-endian machine. A bfloat16 is the upper half of a float32. */
typedef struct {
    enum { FLOAT32, BFLOAT16, QASYMM8 } dtype;
    double scale, zero_point;
} Format;

static const size_t BYTES[] = {4, 2, 1};

static Format format_of(const char *scale, const char *zero_point) {
    if (is("dtype", "float32")) return (Format){FLOAT32, 1, 0};
    if (is("dtype", "bfloat16")) return (Format){BFLOAT16, 1, 0};
    if (!is("dtype", "qasymm8")) fail("unsupported dtype in", line);
    return (Format){QASYMM8, number(scale), number(zero_point)};
}

/* A tensor lies between two guards, and all three start out as poison. A read past an end then
 * spoils the result, and jaxval judge sees a write past an end of the output. */
static unsigned char *guarded(size_t bytes) {
    size_t guard = (size_t)number("guard");
    unsigned char *buffer = malloc(bytes + 2 * guard);
    if (!buffer) fail("out of memory in", line);
    return (unsigned char *)memset(buffer, (int)number("poison"), bytes + 2 * guard) + guard;
}

static double read_element(const unsigned char *tensor, long at, Format format) {
    uint32_t bits = 0;
    float real;
    memcpy(&bits, tensor + at * BYTES[format.dtype], BYTES[format.dtype]);
    if (format.dtype == QASYMM8) return format.scale * (bits - format.zero_point);
    if (format.dtype == BFLOAT16) bits <<= 16;
    memcpy(&real, &bits, sizeof real);
    return real;
}

static void write_element(unsigned char *tensor, long at, Format format, double value) {
    if (format.dtype == BFLOAT16 && isnormal(value)) {
        double spacing = ldexp(1, (int)fmax(ilogb(value), -126) - 7);
        value = ROUND(value / spacing) * spacing;
    }
    float real = (float)value;
    uint32_t bits;
    memcpy(&bits, &real, sizeof bits);
    if (format.dtype == BFLOAT16) bits >>= 16;
    if (format.dtype == QASYMM8)
        bits = (uint32_t)fmin(fmax(ROUND(value / format.scale) + format.zero_point, 0), 255);
    memcpy(tensor + at * BYTES[format.dtype], &bits, BYTES[format.dtype]);
}

static void reduce_mean(const unsigned char *input, Format from, unsigned char *output, Format to) {
    long shape[MOST_AXES], axes[MOST_AXES], size = 1, outputs = 1;
    int rank = integers("x.shape", shape), is_reduced[MOST_AXES] = {0};
    for (int i = integers("axes", axes); i--;) is_reduced[(axes[i] + rank) % rank] = 1;
    for (int axis = 0; axis < rank; axis++) {
        size *= shape[axis];
        if (!is_reduced[axis]) outputs *= shape[axis];
    }
    double *sums = calloc(outputs, sizeof *sums);
    if (!sums) fail("out of memory in", line);
    for (long i = 0; i < size; i++) {
        long rest = i, at = 0, step = 1;
        for (int axis = rank; axis--; rest /= shape[axis]) {
            if (is_reduced[axis]) continue;
            at += rest % shape[axis] * step;
            step *= shape[axis];
        }
        sums[at] += read_element(input, i, from);
    }
    for (long i = 0; i < outputs; i++) write_element(output, i, to, sums[i] / (size / outputs));
#ifdef OVERRUN
    write_element(output, outputs, to, 0);
#endif
    free(sums);
}

static size_t bytes_of(const char *shape_key, Format format) {
    long shape[MOST_AXES];
    size_t bytes = BYTES[format.dtype];
    for (int axis = integers(shape_key, shape); axis--;) bytes *= shape[axis];
    return bytes;
}

static void run_case(FILE *input, FILE *output) {
    Format from = format_of("x.scale", "x.zero_point");
    Format to = format_of("out.scale", "out.zero_point");
    size_t guard = (size_t)number("guard");
    size_t x_bytes = bytes_of("x.shape", from), y_bytes = bytes_of("out.shape", to);
    unsigned char *x = guarded(x_bytes), *y = guarded(y_bytes);
    fseek(input, (long)number("x.offset"), SEEK_SET);
    if (fread(x, 1, x_bytes, input) != x_bytes) fail("short input in", line);
    reduce_mean(x, from, y, to);
    if (fwrite(y - guard, y_bytes + 2 * guard, 1, output) != 1) fail("cannot write for", line);
    free(x - guard);
    free(y - guard);
}

int main(void) {
    FILE *cases = fopen("cases.txt", "r");
    if (!cases) fail("cannot open", "cases.txt");
    while (fgets(line, sizeof line, cases)) {
        if (strncmp(line, "format=1 ", 9) || !is("op", "reduce_mean")) fail("cannot run", line);
        FILE *input = open_file("x.file", "rb"), *output = open_file("out.guarded", "wb");
        run_case(input, output);
        fclose(input);
        if (fclose(output)) fail("cannot write for", line);
    }
    return fclose(cases);
}
