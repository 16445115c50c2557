/* Finding the words in which two buffers differ, encoding them, and adding them to tiles. changes.py has the same in NumPy. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

/* One row of changes.py's table: the changes of one version to one tile. */
typedef struct {
    int64_t address, tile_bytes, word_bytes, count, gap_bytes, difference_bytes, offset;
} Block;

/* Each byte of a number has a plane of its own, of `count` bytes. */
INLINE uint32_t from_planes(const uint8_t *first, int64_t count, int planes) {
    uint32_t number = 0;
    for (int plane = 0; plane < planes; plane++) number |= (uint32_t)first[plane * count] << 8 * plane;
    return number;
}

/* It returns 0 if a change lies outside the tile. The widths are arguments, so that constants unroll its loops. */
INLINE int add_as(const Block *block, const uint8_t *stream, int word_bytes, int gap_bytes, int difference_bytes) {
    const int64_t count = block->count, words = block->tile_bytes / word_bytes;
    const uint8_t *gaps = stream + block->offset, *differences = gaps + gap_bytes * count;
    uint8_t *tile = (uint8_t *)(intptr_t)block->address;
    int64_t place = -1;
    for (int64_t change = 0; change < count; change++) {
        place += 1 + (int64_t)from_planes(gaps + change, count, gap_bytes);
        if (place >= words) return 0;
        uint32_t zigzag = from_planes(differences + change, count, difference_bytes), word = 0;
        memcpy(&word, tile + place * word_bytes, word_bytes);
        word += (zigzag >> 1) ^ -(zigzag & 1);
        memcpy(tile + place * word_bytes, &word, word_bytes);
    }
    return 1;
}

#define WIDTHS(word, gap, difference) ((word) * 100 + (gap) * 10 + (difference))
#define USUAL(word, gap, difference) \
    case WIDTHS(word, gap, difference): return add_as(block, stream, word, gap, difference)

static int add_block(const Block *block, const uint8_t *stream) {
    switch (WIDTHS(block->word_bytes, block->gap_bytes, block->difference_bytes)) {
        USUAL(1, 1, 1);
        USUAL(1, 2, 1);
        USUAL(2, 1, 1);
        USUAL(2, 1, 2);
        USUAL(2, 2, 1);
        USUAL(2, 2, 2);
    }
    return add_as(block, stream, (int)block->word_bytes, (int)block->gap_bytes, (int)block->difference_bytes);
}

/* add(blocks, stream) returns whether all changes lay in their tiles. Python has checked the widths and the offsets. */
static PyObject *add(PyObject *module, PyObject *arguments) {
    Py_buffer table, stream;
    if (!PyArg_ParseTuple(arguments, "y*y*", &table, &stream)) return NULL;
    const Block *blocks = table.buf;
    int is_sound = 1;
    Py_BEGIN_ALLOW_THREADS
    for (size_t row = 0; is_sound && row < table.len / sizeof(Block); row++) is_sound = add_block(blocks + row, stream.buf);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&table);
    PyBuffer_Release(&stream);
    return PyBool_FromLong(is_sound);
}

enum { LANE_BYTES = 8, SCAN_BYTES = 4096 };

typedef struct {
    int64_t start;
    uint64_t differing_bits;
} Lane;

INLINE Lane lane_at(const uint8_t *first, const uint8_t *second, int64_t start, int64_t nbytes) {
    uint64_t one = 0, other = 0;
    memcpy(&one, first + start, nbytes);
    memcpy(&other, second + start, nbytes);
    return (Lane){start, one ^ other};
}

/* It keeps the lanes that differ, and returns their number. No branch asks which do, since none could be predicted. */
INLINE int scan(const uint8_t *first, const uint8_t *second, int64_t start, int64_t stop, Lane *lanes) {
    int count = 0;
#pragma GCC unroll 8
    for (; start + LANE_BYTES <= stop; start += LANE_BYTES) {
        lanes[count] = lane_at(first, second, start, LANE_BYTES);
        count += lanes[count].differing_bits != 0;
    }
    if (start == stop) return count;
    lanes[count] = lane_at(first, second, start, stop - start);
    return count + (lanes[count].differing_bits != 0);
}

/* It returns -1 once there are more than `room` places. */
static int64_t find_places(const uint8_t *first, const uint8_t *second, int64_t nbytes, int word_bytes, int64_t *places,
                           int64_t room) {
    const uint64_t word_mask = UINT64_MAX >> (64 - 8 * word_bytes);
    const int word_shift = __builtin_ctz(word_bytes);
    Lane lanes[SCAN_BYTES / LANE_BYTES];
    int64_t count = 0;
    for (int64_t start = 0; start < nbytes; start += SCAN_BYTES) {
        int found = scan(first, second, start, nbytes - start < SCAN_BYTES ? nbytes : start + SCAN_BYTES, lanes);
        for (Lane *lane = lanes; lane < lanes + found; lane++) {
            for (uint64_t bits = lane->differing_bits; bits;) {
                int byte = __builtin_ctzll(bits) / 8 & -word_bytes;
                if (count == room) return -1;
                places[count++] = (lane->start + byte) >> word_shift;
                bits &= ~(word_mask << 8 * byte);
            }
        }
    }
    return count;
}

/* find(first, second, word_bytes, places) returns how many of `places` it has filled. */
static PyObject *find(PyObject *module, PyObject *arguments) {
    Py_buffer first, second, places;
    int word_bytes;
    if (!PyArg_ParseTuple(arguments, "y*y*iw*", &first, &second, &word_bytes, &places)) return NULL;
    int64_t count, nbytes = first.len < second.len ? first.len : second.len;
    Py_BEGIN_ALLOW_THREADS
    count = find_places(first.buf, second.buf, nbytes, word_bytes, places.buf, places.len / sizeof(int64_t));
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&first);
    PyBuffer_Release(&second);
    PyBuffer_Release(&places);
    return PyLong_FromLongLong(count);
}

enum { MOST_GAP_BYTES = 3 };

typedef struct {
    uint32_t gap, difference;
} Largest;

INLINE void to_planes(uint32_t number, uint8_t *first, int64_t count, int planes) {
    for (int plane = 0; plane < planes; plane++) first[plane * count] = (uint8_t)(number >> 8 * plane);
}

INLINE Largest take_as(uint8_t *old, const uint8_t *new, int word_bytes, const int64_t *places, int64_t count,
                       uint8_t *planes) {
    const int spare_bits = 32 - 8 * word_bytes;
    Largest largest = {0, 0};
    for (int64_t change = 0, last = -1; change < count; last = places[change++]) {
        const int64_t start = places[change] * word_bytes;
        uint32_t old_word = 0, new_word = 0;
        memcpy(&old_word, old + start, word_bytes);
        memcpy(&new_word, new + start, word_bytes);
        memcpy(old + start, &new_word, word_bytes);
        const int32_t difference = (int32_t)((new_word - old_word) << spare_bits) >> spare_bits;
        const uint32_t zigzag = (uint32_t)difference << 1 ^ (uint32_t)(difference >> 31);
        const uint32_t gap = (uint32_t)(places[change] - last - 1);
        to_planes(gap, planes + change, count, MOST_GAP_BYTES);
        to_planes(zigzag, planes + MOST_GAP_BYTES * count + change, count, word_bytes);
        if (gap > largest.gap) largest.gap = gap;
        if (zigzag > largest.difference) largest.difference = zigzag;
    }
    return largest;
}

/* take(old, new, word_bytes, places, planes) returns the largest gap and difference. `find` has given the places. */
static PyObject *take(PyObject *module, PyObject *arguments) {
    Py_buffer old, new, places, planes;
    int word_bytes;
    if (!PyArg_ParseTuple(arguments, "w*y*iy*w*", &old, &new, &word_bytes, &places, &planes)) return NULL;
    const int64_t count = places.len / sizeof(int64_t);
    const Largest largest = word_bytes == 1   ? take_as(old.buf, new.buf, 1, places.buf, count, planes.buf)
                            : word_bytes == 2 ? take_as(old.buf, new.buf, 2, places.buf, count, planes.buf)
                                              : take_as(old.buf, new.buf, 4, places.buf, count, planes.buf);
    PyBuffer_Release(&old);
    PyBuffer_Release(&new);
    PyBuffer_Release(&places);
    PyBuffer_Release(&planes);
    return Py_BuildValue("II", largest.gap, largest.difference);
}

static PyMethodDef methods[] = {
    {"add", add, METH_VARARGS, NULL}, {"find", find, METH_VARARGS, NULL}, {"take", take, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
