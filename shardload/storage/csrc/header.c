/* Parsing a safetensors header into columns, with no Python for each tensor.
 *
 * This reads only headers as their writers lay them out. It gives up on all else, such as an escape in a name or a
 * further key. header_parser.py then parses the header itself, and says what is wrong with it. */
#define PY_SSIZE_T_CLEAN
#include "module.h"

#include <stdint.h>
#include <string.h>

enum { MOST_DIGITS = 18, MOST_EXPERT_DIGITS = 9, MOST_KIND_BYTES = 1024, LEAST_ENTRY_BYTES = 32 };

/* Some bytes of the header. As a cursor, it holds what is still to be read. */
typedef struct {
    const char *at, *end;
} Text;

typedef struct {
    Text name, dtype, shape;
    int64_t start, stop;
} Entry;

typedef struct {
    int64_t kind, expert, start, stop;
} Row;

static int length(Text text) { return (int)(text.end - text.at); }
static int is_digit(char c) { return c >= '0' && c <= '9'; }
static int is_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

static int equals(Text text, const char *word) {
    return (size_t)length(text) == strlen(word) && memcmp(text.at, word, strlen(word)) == 0;
}

/* Each `take` function moves the cursor past spaces and one thing, and returns whether that thing was there. */

static void skip_spaces(Text *cursor) {
    while (cursor->at < cursor->end && is_space(*cursor->at)) cursor->at++;
}

static int take(Text *cursor, char sign) {
    skip_spaces(cursor);
    if (cursor->at == cursor->end || *cursor->at != sign) return 0;
    cursor->at++;
    return 1;
}

static int take_plain_string(Text *cursor, Text *string) {
    if (!take(cursor, '"')) return 0;
    const char *quote = memchr(cursor->at, '"', (size_t)length(*cursor));
    if (!quote) return 0;
    unsigned char is_unusual = 0;
    for (const char *at = cursor->at; at < quote; at++) is_unusual |= (*at == '\\') | ((unsigned char)*at < ' ');
    *string = (Text){cursor->at, quote};
    cursor->at = quote + 1;
    return !is_unusual;
}

static int take_any_string(Text *cursor) {
    if (!take(cursor, '"')) return 0;
    while (cursor->at < cursor->end && *cursor->at != '"')
        cursor->at += *cursor->at == '\\' && length(*cursor) > 1 ? 2 : 1;
    return take(cursor, '"');
}

/* A number has no sign and no leading zero. */
static int take_number(Text *cursor, int64_t *number) {
    skip_spaces(cursor);
    const char *first = cursor->at;
    for (*number = 0; cursor->at < cursor->end && is_digit(*cursor->at); cursor->at++) {
        if (cursor->at - first == MOST_DIGITS) return 0;
        *number = *number * 10 + (*cursor->at - '0');
    }
    return cursor->at > first && (*first != '0' || cursor->at == first + 1);
}

static int take_shape(Text *cursor, Text *shape) {
    int64_t size;
    if (!take(cursor, '[')) return 0;
    shape->at = cursor->at - 1;
    if (!take(cursor, ']')) {
        do {
            if (!take_number(cursor, &size)) return 0;
        } while (take(cursor, ','));
        if (!take(cursor, ']')) return 0;
    }
    shape->end = cursor->at;
    return 1;
}

static int take_offsets(Text *cursor, Entry *entry) {
    return take(cursor, '[') && take_number(cursor, &entry->start) && take(cursor, ',') &&
           take_number(cursor, &entry->stop) && take(cursor, ']');
}

/* An entry has its three keys, in any order. */
static int take_entry(Text *cursor, Entry *entry) {
    int has_dtype = 0, has_shape = 0, has_offsets = 0;
    for (int count = 0; count < 3; count++) {
        Text key;
        if (!take(cursor, count ? ',' : '{') || !take_plain_string(cursor, &key) || !take(cursor, ':')) return 0;
        if (equals(key, "dtype")) has_dtype = take_plain_string(cursor, &entry->dtype);
        if (equals(key, "shape")) has_shape = take_shape(cursor, &entry->shape);
        if (equals(key, "data_offsets")) has_offsets = take_offsets(cursor, entry);
    }
    return has_dtype && has_shape && has_offsets && take(cursor, '}');
}

/* This finds only where a map of strings ends. Python checks the strings. */
static int take_metadata(Text *cursor, Text *metadata) {
    if (!take(cursor, '{')) return 0;
    metadata->at = cursor->at - 1;
    if (!take(cursor, '}')) {
        do {
            if (!take_any_string(cursor) || !take(cursor, ':') || !take_any_string(cursor)) return 0;
        } while (take(cursor, ','));
        if (!take(cursor, '}')) return 0;
    }
    metadata->end = cursor->at;
    return 1;
}

/* Returns the number in a name's last `experts.N.`, or -1. `digits` is where it stands, or else the name's end. */
static int64_t find_expert(Text name, Text *digits) {
    static const char WORD[] = "experts.";
    const int word_length = sizeof WORD - 1;
    for (int start = length(name) - 1; start >= word_length; start--) {
        const char *first = name.at + start;
        if (!is_digit(*first) || memcmp(first - word_length, WORD, word_length) != 0) continue;
        Text rest = {first, name.end};
        int64_t number;
        if (take_number(&rest, &number) && rest.at - first <= MOST_EXPERT_DIGITS && length(rest) && *rest.at == '.') {
            *digits = (Text){first, rest.at};
            return number;
        }
    }
    *digits = (Text){name.end, name.end};
    return -1;
}

static char *put(char *out, Text text, const char *after) {
    memcpy(out, text.at, (size_t)length(text));
    return stpcpy(out + length(text), after);
}

/* Returns the number of the entry's kind, or -1. A key of `kinds` is the JSON of a `_StatedKind`. */
static int64_t number_of_kind(const Entry *entry, Text digits, PyObject *kinds) {
    char text[MOST_KIND_BYTES + 16];
    if (length(entry->name) + length(entry->dtype) + length(entry->shape) > MOST_KIND_BYTES) return -1;
    char *end = stpcpy(text, "[\"");
    end = put(end, (Text){entry->name.at, digits.at}, "\",\"");
    end = put(end, (Text){digits.end, entry->name.end}, "\",\"");
    end = put(end, entry->dtype, "\",");
    end = put(end, entry->shape, "]");

    PyObject *key = PyBytes_FromStringAndSize(text, end - text);
    if (!key) return -1;
    int64_t number;
    PyObject *known = PyDict_GetItem(kinds, key);
    if (known) {
        number = PyLong_AsLongLong(known);
    } else {
        number = PyDict_Size(kinds);
        PyObject *value = PyLong_FromLongLong(number);
        if (!value || PyDict_SetItem(kinds, key, value) < 0) number = -1;
        Py_XDECREF(value);
    }
    Py_DECREF(key);
    return number;
}

static int add_row(const Entry *entry, PyObject *names, PyObject *kinds, Row *rows) {
    Text digits;
    Row *row = &rows[PyList_Size(names)];
    row->start = entry->start;
    row->stop = entry->stop;
    row->expert = find_expert(entry->name, &digits);
    row->kind = number_of_kind(entry, digits, kinds);
    if (row->kind < 0) return 0;
    PyObject *name = PyUnicode_DecodeUTF8(entry->name.at, length(entry->name), NULL);
    const int is_added = name && PyList_Append(names, name) == 0;
    Py_XDECREF(name);
    return is_added;
}

static int take_header(Text *cursor, PyObject *names, PyObject *kinds, Row *rows, Text *metadata) {
    if (!take(cursor, '{')) return 0;
    do {
        Entry entry;
        if (!take_plain_string(cursor, &entry.name) || !take(cursor, ':')) return 0;
        if (equals(entry.name, "__metadata__")) {
            if (metadata->at || !take_metadata(cursor, metadata)) return 0;
        } else if (!take_entry(cursor, &entry) || !add_row(&entry, names, kinds, rows)) {
            return 0;
        }
    } while (take(cursor, ','));
    if (!take(cursor, '}')) return 0;
    skip_spaces(cursor);
    return cursor->at == cursor->end;
}

static PyObject *parse_header(PyObject *module, PyObject *header) {
    (void)module;
    char *bytes;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(header, &bytes, &size) < 0) return NULL;
    if (size > INT_MAX) Py_RETURN_NONE;
    Text cursor = {bytes, bytes + size}, metadata = {NULL, NULL};
    Row *rows = PyMem_Malloc((size_t)(size / LEAST_ENTRY_BYTES + 1) * sizeof(Row));
    PyObject *names = PyList_New(0), *kinds = PyDict_New(), *result = NULL;
    if (rows && names && kinds && take_header(&cursor, names, kinds, rows, &metadata)) {
        result = Py_BuildValue("OOy#y#", names, kinds, (char *)rows, PyList_Size(names) * (Py_ssize_t)sizeof(Row),
                               metadata.at, (Py_ssize_t)(metadata.at ? length(metadata) : 0));
    }
    PyMem_Free(rows);
    Py_XDECREF(names);
    Py_XDECREF(kinds);
    if (result) return result;
    PyErr_Clear();
    Py_RETURN_NONE;
}

PyMethodDef header_methods[] = {
    {"parse_header", parse_header, METH_O, "parse_header(text) -> (names, kinds, rows, metadata), or None"},
    {NULL, NULL, 0, NULL},
};
