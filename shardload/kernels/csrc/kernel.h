/* The decoder's shared types. Every weight is (value(code) - zero) * scale on a matrix, as it is stored. */
#ifndef SHARDLOAD_KERNEL_H
#define SHARDLOAD_KERNEL_H

#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "safetensors is little-endian, and so is this kernel"
#endif
#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_AVX2_KERNEL 1
#endif
/* Plain loops that are worth compiling a second time, where the loader can choose between the two. */
#if defined(HAS_AVX2_KERNEL) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif
/* Compiles a statement twice, with `name` as a constant. */
#define EITHER_WAY(name, condition, ...)           \
    if (condition) { enum { name = 1 }; __VA_ARGS__; } \
    else { enum { name = 0 }; __VA_ARGS__; }
#define WHOLE ((int64_t)1 << 40)

/* The Python modules list these in the same order. Kinds from BF16 on are whole floats, never packed. */
enum Kind { UINT, INT, E2M1, E2M3, E4M3, E8M0, BOOK, BF16, F16, F32, VERBATIM };
enum Role { CODES, SCALE, ZERO, GROUP_INDEX, GLOBAL_SCALE, CHANNEL_SCALE, CODEBOOK, SCALE_CODEBOOK, NESTED_SCALE, ROLES };
enum Order { IN_ORDER, INTERLEAVED, HIGH_FIRST };
enum { MOST_FIELDS = 6 };
enum Op { FILL, COPY, DECODE, REPACK, REGROUP };
enum Regroup { KEEP, SLICE, RENUMBER };
enum Instructions { ANY_CPU, WITH_AVX2, WITH_AVX512 };
enum Status { OK, OVERFLOW_IN_DTYPE, BAD_GROUP_INDEX, UNEXPECTED_SHUFFLE };

enum { NO_AXIS = -1, ROW_AXIS = 0, COLUMN_AXIS = 1 };
enum { CHUNK = 2048 };      /* the most columns handled at once, so that their factors stay in cache */
enum { BLOCK_ROWS = 256 };
enum { STAGING_SLACK = 64 }; /* wide loads may run this far past the last staged byte */

/* One stored tensor of a weight; see Field in encoding.py. `bits` is 0 where the weight has none.
 * `slot` is the field's position in its encoding, and so among a job's bases. */
typedef struct {
    int64_t kind, bits, packed_axis, word_bits, word_aligned, order, less_one, offset;
    int64_t cell_rows, cell_columns, row_bytes, slot;
} Field;

/* A rectangle of a matrix, and where it goes. */
typedef struct {
    int64_t first_row, row_step, rows, first_column, column_step, columns;
    int64_t out, out_row_bytes, out_column_bytes, out_kind, out_size;
} Rectangle;

/* These two are the rows of a program's tables; see jobs.py. All members have eight bytes. */
typedef struct {
    Field fields[ROLES], into;
    int64_t op, matrix_rows, matrix_columns, divides, global_divides, nested_blocks, out_kind, out_size, arguments[3];
    double factor;
} Operation;

typedef struct {
    int64_t operation, source, destination, offset, strides[2], place[2], first[2], step[2], count[2];
    int64_t bases[MOST_FIELDS];
    double scale_offset;
} Job;

/* A job, joined with its operation and its destination's address. */
typedef struct {
    const Field *fields;
    Field into;
    int64_t matrix_rows, matrix_columns, divides, global_divides, nested_blocks;
    float factor, scale_offset;
    const int64_t *arguments, *place, *bases; /* the bases are by role */
    Rectangle area; /* `out` is the rectangle's corner, but for a REPACK it is the matrix's */
} Task;

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline uint16_t load16(const uint8_t *at) { uint16_t v; memcpy(&v, at, 2); return v; }
static inline uint32_t load32(const uint8_t *at) { uint32_t v; memcpy(&v, at, 4); return v; }
static inline uint64_t load64(const uint8_t *at) { uint64_t v; memcpy(&v, at, 8); return v; }
static inline float as_float(uint32_t bits) { float v; memcpy(&v, &bits, 4); return v; }
static inline uint32_t as_bits(float value) { uint32_t v; memcpy(&v, &value, 4); return v; }

static inline uint8_t *row_of(const Rectangle *r, int64_t row) {
    return (uint8_t *)(intptr_t)(r->out + row * r->out_row_bytes);
}

/* AWQ keeps a word's even values in its low half and its odd ones in its high half. bitsandbytes swaps pairs. */
static inline int64_t slot_of(int64_t order, int64_t index) {
    return order == INTERLEAVED ? (index & ~7) | (index & 7) >> 1 | (index & 1) << 2 : index ^ (order == HIGH_FIRST);
}

/* Where a row's codes start among the words that are packed down each column. */
static inline int64_t bit_of_row(const Field *field, int64_t row) {
    const int64_t slot = slot_of(field->order, row);
    return slot * field->bits + (field->word_aligned ? slot / (32 / field->bits) * (32 % field->bits) : 0);
}

/* XOR with this turns two's complement into an unsigned code, greater by the same amount. */
static inline int sign_flip(int64_t kind, int64_t bits) { return kind == INT ? 1 << (bits - 1) : 0; }

/* The bits of the smallest float32 magnitude that is not finite once rounded to `kind`. */
static inline uint32_t first_unsafe(int64_t kind) {
    return kind == F16 ? 0x477FF000 : kind == BF16 ? 0x7F7F8000 : 0x7F800000;
}

/* field.c */
void init_tables(void);
void unpack_stream(const uint8_t *stream, int64_t bits, int64_t order, int64_t first, int64_t count,
                   uint8_t *codes);
void pack_stream(const uint8_t *codes, int64_t count, int bits, uint8_t *stream);
void close_gaps(const uint8_t *words, int64_t count, int64_t bits, uint8_t *stream);
void unpack_field(const Field *field, const uint8_t *staging, int64_t base, int64_t row, int64_t first,
                  int64_t count, uint8_t *codes);
void to_floats(int64_t kind, const uint8_t *stored, int64_t count, int flip, float *values);
void to_values(const Field *field, const uint8_t *stored, int64_t count, float *values);
void read_field(const Field *field, const uint8_t *staging, int64_t base, int64_t row, int64_t first,
                int64_t count, float *values);

/* avx512.c */
int cpu_decodes_in_avx512(void);

/* scatter.c. `transpose` brings a matrix into the cache.
 * `scatter` takes every `column_step`th value of the block's rows, `columns` of them. */
void transpose(const uint8_t *from, int64_t from_step, uint8_t *to, int64_t to_step, int64_t rows, int64_t columns,
               int64_t size, int use_avx2);
void scatter(const Rectangle *area, const uint8_t *block, int64_t block_row_bytes, int64_t rows, int64_t columns,
             uint8_t *out, int use_avx2);

/* compare.c. Each side is BF16, F16 or F32. The norm is that of the first. */
typedef struct {
    double squared_error, squared_norm, largest;
} Distance;
Distance compare_floats(const uint8_t *const stored[2], const int64_t kinds[2], int64_t count);

/* decode.c */
typedef struct Walk Walk;
Walk *new_walk(void);
enum Status run_decode(const Task *task, const uint8_t *staging, enum Instructions instructions, Walk *walk);
enum Groups { OUT_OF_RANGE, ORDINARY, SHUFFLED };
enum Groups check_groups(const uint8_t *index, int64_t length, int64_t size);

/* copy.c */
void run_fill(const Task *task);
void run_copy(const Task *task, const uint8_t *staging, int use_avx2);

/* repack.c */
void run_repack(const Task *task, const uint8_t *staging);
enum Status run_regroup(const Task *task, const uint8_t *staging);

#endif
