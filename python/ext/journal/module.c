/* Reads the commits of a run's events.jsonl, which are nearly all of its lines. It knows only the
 * plain form that Danaus writes, and leaves every other line to a full JSON parser. */
#define PY_SSIZE_T_CLEAN
#include "common/convert.h"

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { BATCH = 1024, MASK_BITS = 64 };
enum { TIME, STEP, TOKENS, LOSS, NUMBERS };

typedef struct {
    const char *at, *end;
} cursor;

typedef struct {
    double numbers[NUMBERS];
    uint64_t replicas;
} commit;

static bool take(cursor *line, const char *text) {
    size_t size = strlen(text);
    if ((size_t)(line->end - line->at) < size || memcmp(line->at, text, size) != 0)
        return false;
    line->at += size;
    return true;
}

static bool at_digit(const cursor *line) {
    return line->at < line->end && *line->at >= '0' && *line->at <= '9';
}

/* Right to a few units in the last place, which is enough for a chart. */
static bool take_number(cursor *line, double *value) {
    double sign = take(line, "-") ? -1 : 1, whole = 0, fraction = 0, scale = 1;
    if (!at_digit(line))
        return false;
    while (at_digit(line))
        whole = (whole * 10) + (*line->at++ - '0');
    if (take(line, "."))
        for (; at_digit(line); scale *= 10)
            fraction = (fraction * 10) + (*line->at++ - '0');
    *value = sign * (whole + (fraction / scale));
    return isfinite(*value);
}

static bool take_replicas(cursor *line, uint64_t *replicas) {
    do {
        double replica;
        if (!take_number(line, &replica) || replica < 0 || replica >= MASK_BITS)
            return false;
        *replicas |= UINT64_C(1) << (unsigned)replica;
    } while (take(line, ", "));
    return take(line, "]");
}

static bool skip_list(cursor *line) {
    const char *close = memchr(line->at, ']', (size_t)(line->end - line->at));
    if (close)
        line->at = close + 1;
    return close;
}

static bool read_commit(cursor line, commit *read) {
    double *numbers = read->numbers, quorum;
    *read = (commit){.numbers[LOSS] = NAN};
    return take(&line, "{\"t\": ") && take_number(&line, &numbers[TIME]) &&
           take(&line, ", \"event\": \"commit\", \"step\": ") &&
           take_number(&line, &numbers[STEP]) && take(&line, ", \"quorum_id\": ") &&
           take_number(&line, &quorum) && take(&line, ", \"replicas\": [") &&
           take_replicas(&line, &read->replicas) && take(&line, ", \"batches\": [") &&
           skip_list(&line) && take(&line, ", \"tokens\": ") &&
           take_number(&line, &numbers[TOKENS]) && take(&line, ", \"loss\": ") &&
           (take(&line, "null") || take_number(&line, &numbers[LOSS])) && take(&line, "}") &&
           line.at == line.end;
}

static PyObject *scan(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *text;
    Py_ssize_t size, offset;
    double origin;
    if (!PyArg_ParseTuple(arguments, "y#nd", &text, &size, &offset, &origin))
        return NULL;
    if (offset < 0 || offset > size)
        return PyErr_Format(PyExc_ValueError, "offset %zd is outside the text", offset);
    double columns[NUMBERS][BATCH];
    uint64_t replicas[BATCH];
    Py_ssize_t count = 0;
    for (commit read; count < BATCH; count++) {
        const char *end = memchr(text + offset, '\n', (size_t)(size - offset));
        if (!end || !read_commit((cursor){text + offset, end}, &read))
            break;
        read.numbers[TIME] -= origin;
        for (int column = 0; column < NUMBERS; column++)
            columns[column][count] = read.numbers[column];
        replicas[count] = read.replicas;
        offset = end + 1 - text;
    }
    Py_ssize_t bytes = count * (Py_ssize_t)sizeof(double);
    return Py_BuildValue("n(y#y#y#y#y#)", offset, columns[TIME], bytes, columns[STEP], bytes,
                         columns[TOKENS], bytes, columns[LOSS], bytes, replicas, bytes);
}

static PyMethodDef functions[] = {
    {"scan", scan, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "danaus._journal",
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__journal(void) {
    return PyModuleDef_Init(&definition);
}
