// The masks of masks.py, bit for bit, and the gradient that passes through one.
// The build defines DROPOUT, which is 0 or 1, and the adapter's RANK.

struct Dropout {
    const u64* seed;
    int threshold;
};

// The first word of Philox 4x32, with ten rounds and the row as its counter. Triton's `randint` is the same.
INLINE u32 key_of_row(u64 seed, u32 row) {
    u32 words[4] = {row, 0, 0, 0};
    u32 low_key = seed;
    u32 high_key = seed >> 32;
    UNROLL for (int round = 0; round < 10; round++) {
        u64 first = u64(words[0]) * 0xD2511F53;
        u64 second = u64(words[2]) * 0xCD9E8D57;
        words[0] = u32(second >> 32) ^ words[1] ^ low_key;
        words[1] = second;
        words[2] = u32(first >> 32) ^ words[3] ^ high_key;
        words[3] = first;
        low_key += 0x9E3779B9;
        high_key += 0xBB67AE85;
    }
    return words[0];
}

// This thread's part of a mask, in a warp's 16 rows. Its elements are numbered as those of an accumulator.
struct Mask {
    static constexpr u32 COLUMN_STEP = 0x61C88647;
    u32 starts[2];
    int threshold;

    // From the warp's first row and column.
    static INLINE Mask at(Dropout dropout, int row, int column) {
        u64 seed = __ldg(dropout.seed);
        u32 offset = (column + lane() % 4 * 2) * COLUMN_STEP;
        int own_row = row + lane() / 4;
        return {{key_of_row(seed, own_row) + offset, key_of_row(seed, own_row + 8) + offset}, dropout.threshold};
    }

    INLINE bool keeps(int element) const {
        u32 bits = starts[element / 2 % 2] + (element / 4 * 8 + element % 2) * COLUMN_STEP;
        bits = (bits ^ bits >> 16) * 0x21F0AAAD;
        bits = (bits ^ bits >> 15) * 0x735A2D97;
        return int(bits) >= threshold;
    }

    // Zeroes the dropped halves of this thread's `pair`-th register.
    INLINE u32 applied(u32 values, int pair) const {
        if (!keeps(2 * pair)) values &= 0xffff0000;
        if (!keeps(2 * pair + 1)) values &= 0x0000ffff;
        return values;
    }
};

// A quarter of a thin matrix's row. A product may take the ranks in any order that both its factors share, so each of
// the four threads of a row reads its share in one piece.
constexpr int RANK_PAIRS = RANK ? RANK / 8 : 1;

struct alignas(RANK_PAIRS % 4 == 0 ? 16 : RANK_PAIRS % 2 == 0 ? 8 : 4) Ranks {
    u32 pairs[RANK_PAIRS];

    INLINE u32 operator[](int index) const { return index < RANK_PAIRS ? pairs[index] : 0; }
};

// `mask * (d_low @ a)`: an adapter's part of its input's gradient. The mask keeps it out of the frozen matmul.
struct MaskedTerm {
    const Ranks* d_low;
    const Ranks* a_transposed;
    Dropout dropout;
};

// A term in a warp's 16 rows, from some column on.
struct TermRows {
    Mask mask;
    Ranks upper, lower;
    const Ranks* a_transposed;
    int column, columns;

    static INLINE Ranks own_ranks(const Ranks* matrix, int first_row, int rows) {
        return matrix[min(first_row + lane() / 4, rows - 1) * 4 + lane() % 4];
    }

    static INLINE TermRows at(const MaskedTerm& term, int row, int column, Shape shape) {
        Ranks upper = own_ranks(term.d_low, row, shape.rows);
        Ranks lower = own_ranks(term.d_low, row + 8, shape.rows);
        return {Mask::at(term.dropout, row, column), upper, lower, term.a_transposed, column, shape.columns};
    }

    // To the four sums of that block of eight columns.
    INLINE void add_to(float* sums, int block) const {
        Ranks right = own_ranks(a_transposed, column + 8 * block, columns);
        float product[4] = {};
        UNROLL for (int pair = 0; pair < RANK_PAIRS; pair += 2) {
            u32 left[] = {upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]};
            mma(product, left, right[pair], right[pair + 1]);
        }
        UNROLL for (int index = 0; index < 4; index++) {
            if (mask.keeps(4 * block + index)) sums[index] += product[index];
        }
    }
};
