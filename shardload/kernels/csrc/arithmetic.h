/* Decoding rows by computing each value, sixteen at a time. */

/* Sources of values, besides E4M3, BOOK and the whole floats. */
enum { INT_STREAM = UINT, INT_BYTES = INT, MINIFLOAT = E2M1, INT_WORDS = -1 };
enum Factors { PER_CELL, PER_COLUMN, WITH_CHANNEL, DIVIDING };

INLINE int is_integer(int source) { return source == INT_STREAM || source == INT_BYTES || source == INT_WORDS; }
INLINE int is_minifloat(int source) { return source == MINIFLOAT || source == E4M3; }

typedef struct {
    Unpacker unpacker;
    int flip, shift, mask; /* the last two take a row's code out of each word */
    __m256i half_mask;     /* a minifloat, shifted into a float16, is its value over `gain` */
    float gain;
    Sixteen book;
    __m256i largest; /* of the E4M3 codes or whole floats seen */
} Lanes;

INLINE Lanes lanes_for(const Strip *strip) {
    return (Lanes){
        .unpacker = unpacker_for(strip),
        .flip = sign_flip(strip->kind, bits_of(strip)),
        .mask = (1 << bits_of(strip)) - 1,
        .half_mask = _mm256_set1_epi16((int16_t)(strip->kind == E2M1 ? 0x8E00 : 0x8F80)),
        .gain = strip->kind == E4M3 ? 0x1p8f : 0x1p14f,
        .book = load_floats(strip->book),
    };
}

/* Minifloats come without their gain. */
INLINE Sixteen values_at(Lanes *lanes, const uint8_t *at, int source) {
    switch (source) {
    case INT_STREAM: return from_integers(codes_at(&lanes->unpacker, at) ^ _mm256_set1_epi16((int16_t)lanes->flip));
    case INT_BYTES: return from_bytes(at, lanes->flip);
    case INT_WORDS: return from_words(at, lanes->shift, lanes->mask);
    case BOOK: return from_book(lanes->book, codes_at(&lanes->unpacker, at));
    case MINIFLOAT: return from_halves(_mm256_srai_epi16(lifted(&lanes->unpacker, at), 3) & lanes->half_mask);
    case E4M3: {
        const __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load128(at)), 7) & _mm256_set1_epi16(~0x4000);
        lanes->largest = _mm256_max_epu16(lanes->largest, _mm256_add_epi16(halves, halves));
        return from_halves(halves);
    }
    case BF16: return from_bfloats(load256(at));
    case F16: return from_halves(load256(at));
    default: {
        float values[16];
        memcpy(values, at, sizeof values);
        return load_floats(values);
    }
    }
}

INLINE int all_finite(const Lanes *lanes, int source, int out_kind) {
    __m256i unsafe = source == E4M3 ? _mm256_cmpeq_epi16(lanes->largest, _mm256_set1_epi16(0x7F00))
                                    : _mm256_cmpgt_epi32(lanes->largest, _mm256_set1_epi32(first_unsafe(out_kind) - 1));
    return _mm256_testz_si256(unsafe, unsafe);
}

INLINE int by_arithmetic(WORK_PARAMETERS, int source, int out_kind, enum Factors factors) {
    Lanes lanes = lanes_for(strip);
    const Sixteen gain = repeat(lanes.gain);
    const int64_t cell = strip->cell, step = 2 * strip->pitch, skipped = first / cell - strip->first_cell;
    const int64_t first_stop = factors == PER_COLUMN ? stop : (first / cell + 1) * cell;
    const int64_t first_byte = (first - strip->codes_from) / 8 * strip->pitch;
    const float *first_channel = factors == WITH_CHANNEL ? strip->channel + (first - strip->channel_from) : NULL;
    for (int64_t row = 0; row < rows; row++) {
        const uint8_t *codes = strip->codes[row] + first_byte;
        const float *scales = strip->scales[row] + skipped, *zeros = strip->zeros[row] + skipped;
        const float *channel = first_channel;
        if (source == INT_WORDS) lanes.shift = strip->shifts[row];
        uint8_t *out = top + row * row_bytes;
        for (int64_t column = first, cell_stop = first_stop; column < stop; cell_stop += cell, scales++, zeros++) {
            Sixteen scale = repeat(*scales), zero = repeat(*zeros);
            if (is_minifloat(source) && factors != DIVIDING) scale = times(scale, gain);
            const int64_t last = min64(stop, cell_stop);
            do {
                __builtin_prefetch(out + AHEAD);
                Sixteen values = values_at(&lanes, codes, source);
                if (factors == PER_COLUMN) {
                    scale = load_floats(scales), zero = load_floats(zeros), scales += 16, zeros += 16;
                    if (is_minifloat(source)) scale = times(scale, gain);
                }
                if (source >= BF16) lanes.largest = _mm256_max_epi32(lanes.largest, larger_magnitudes(values));
                else if (factors == DIVIDING) values = over(times(values, gain), scale);
                else values = times(is_integer(source) ? minus(values, zero) : values, scale);
                if (factors == WITH_CHANNEL) values = times(values, load_floats(channel)), channel += 16;
                if (out_kind == F32) store_floats((float *)out, values);
                else store256(out, out_kind == BF16 ? to_bfloats(values) : to_halves(values));
                out += out_kind == F32 ? 64 : 32, codes += step;
            } while ((column += 16) < last);
        }
    }
    return all_finite(&lanes, source, out_kind);
}

INLINE int with_any_factors(WORK_PARAMETERS, int source, int out_kind) {
    if (source >= BF16) return by_arithmetic(WORK, source, out_kind, PER_CELL);
    if (strip->divides)
        return source == E4M3 && strip->cell > 1 && !strip->channel && by_arithmetic(WORK, source, out_kind, DIVIDING);
    if (source == INT_WORDS) return !strip->channel && by_arithmetic(WORK, source, out_kind, PER_COLUMN);
    if (strip->channel) return strip->cell > 1 && by_arithmetic(WORK, source, out_kind, WITH_CHANNEL);
    if (strip->cell == 1) return by_arithmetic(WORK, source, out_kind, PER_COLUMN);
    return by_arithmetic(WORK, source, out_kind, PER_CELL);
}

INLINE int to_any_kind(WORK_PARAMETERS, int source) {
    switch (strip->out_kind) {
    case BF16: return with_any_factors(WORK, source, BF16);
    case F16: return with_any_factors(WORK, source, F16);
    default: return with_any_factors(WORK, source, F32);
    }
}

static TARGET int compute_rows(WORK_PARAMETERS) {
    if (in_words(strip)) return to_any_kind(WORK, INT_WORDS);
    switch (strip->kind) {
    case UINT:
    case INT: return strip->pitch == 8 ? to_any_kind(WORK, INT_BYTES) : to_any_kind(WORK, INT_STREAM);
    case BOOK: return to_any_kind(WORK, BOOK);
    case E4M3: return to_any_kind(WORK, E4M3);
    case BF16: return to_any_kind(WORK, BF16);
    case F16: return to_any_kind(WORK, F16);
    case F32: return to_any_kind(WORK, F32);
    default: return to_any_kind(WORK, MINIFLOAT);
    }
}
