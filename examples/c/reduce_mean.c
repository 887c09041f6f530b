/* A reduce_mean kernel in C, and the few lines that connect it to jaxval.
 *
 *   jaxval export cases --op reduce_mean --dtype float32,bfloat16,qasymm8
 *   cc -O2 reduce_mean.c -lm -o reduce_mean && (cd cases && ../reduce_mean)
 *   jaxval judge cases
 *
 * Compile with -DTRUNCATE for a kernel that rounds its results down, and watch it fail.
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

static double read_element(FILE *file, Format format) {
    uint32_t bits = 0;
    float real;
    if (fread(&bits, BYTES[format.dtype], 1, file) != 1) fail("short input in", line);
    if (format.dtype == QASYMM8) return format.scale * (bits - format.zero_point);
    if (format.dtype == BFLOAT16) bits <<= 16;
    memcpy(&real, &bits, sizeof real);
    return real;
}

static void write_element(FILE *file, Format format, double value) {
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
    if (fwrite(&bits, BYTES[format.dtype], 1, file) != 1) fail("cannot write for", line);
}

static void reduce_mean(FILE *input, FILE *output) {
    Format from = format_of("x.scale", "x.zero_point");
    Format to = format_of("out.scale", "out.zero_point");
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
        sums[at] += read_element(input, from);
    }
    for (long i = 0; i < outputs; i++) write_element(output, to, sums[i] / (size / outputs));
    free(sums);
}

int main(void) {
    FILE *cases = fopen("cases.txt", "r");
    if (!cases) fail("cannot open", "cases.txt");
    while (fgets(line, sizeof line, cases)) {
        if (strncmp(line, "format=1 ", 9) || !is("op", "reduce_mean")) fail("cannot run", line);
        FILE *input = open_file("x.file", "rb"), *output = open_file("out.raw", "wb");
        fseek(input, (long)number("x.offset"), SEEK_SET);
        reduce_mean(input, output);
        fclose(input);
        if (fclose(output)) fail("cannot write for", line);
    }
    return fclose(cases);
}
