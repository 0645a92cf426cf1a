// From the gradient of down's output to those of gate and up, and of the adapters' matrices that lie between.
// The gradient of `hidden` never leaves the registers.
// The build defines RANK, DROPOUT and THIN_PRODUCTS. Without thin products, it stores `hidden` for the caller's.

#define TRANSPOSED 1
#define TILE_WIDTH COLUMNS
#define TERM_DEPTH (DROPOUT ? 0 : RANK)

#include "pipeline.cuh"
#include "activation.cuh"
#include "dropout.cuh"

// The epilogue takes a tile in chunks of columns, and the thin matrices in slices of the rank.
constexpr int CHUNK = 64;
constexpr int CHUNKS = COLUMNS / CHUNK;
constexpr int CHUNK_BYTES = TILE_ROWS * ROW_BYTES;
constexpr int SLICE = 16;
constexpr int SLICES = THIN_PRODUCTS ? (RANK + SLICE - 1) / SLICE : 0;
constexpr int SLICE_ROW_BYTES = 2 * SLICE;
constexpr int LOW_BYTES = TILE_ROWS * SLICE_ROW_BYTES;
constexpr int B_BYTES = CHUNK * SLICE_ROW_BYTES;
constexpr int THIN_BYTES = SLICES ? 3 * LOW_BYTES + 2 * B_BYTES : 0;
static_assert(3 * CHUNK_BYTES + THIN_BYTES <= EPILOGUE_BYTES);

enum { GATE, UP, HIDDEN };

// Gate and up are replaced by their gradients.
INLINE u32 chunk_of(int matrix) { return epilogue_memory() + matrix * CHUNK_BYTES; }

// For `hidden` it is the gradient of down's `low`.
INLINE u32 low_of(int matrix) { return chunk_of(3) + matrix * LOW_BYTES; }

INLINE u32 b_of(int matrix) { return low_of(3) + matrix * B_BYTES; }

INLINE bool is_leader() { return threadIdx.x % WARPGROUP == 0; }

// `d_hidden` is this thread's pairs of the chunk, in that half of the rows. With dropout it lacks down's `term`.
INLINE void through_activation(const u32* d_hidden, int half, const TermRows& term) {
    int row = warp_row(half) + lane() % 16;
    u32 gate[CHUNK / 4], up[CHUNK / 4], hidden[CHUNK / 4];
    auto offset = [&](int block) { return row * ROW_BYTES + ((2 * block + lane() / 16) ^ (row % 8)) * 16; };
    UNROLL for (int block = 0; block < CHUNK / 16; block++) {
        load_fragment(gate + 4 * block, chunk_of(GATE) + offset(block));
        load_fragment(up + 4 * block, chunk_of(UP) + offset(block));
    }
    UNROLL for (int block = 0; block < CHUNK / 8; block++) {
        const u32* own = d_hidden + 2 * block;
        float d_block[] = {first_of(own[0]), second_of(own[0]), first_of(own[1]), second_of(own[1])};
        if (DROPOUT) term.add_to(d_block, block);
        UNROLL for (int below = 0; below < 2; below++) {
            int pair = 2 * block + below;
            Activated first = activate(first_of(gate[pair]), first_of(up[pair]));
            Activated second = activate(second_of(gate[pair]), second_of(up[pair]));
            float d_first = d_block[2 * below];
            float d_second = d_block[2 * below + 1];
            gate[pair] = pack(d_first * first.by_gate, d_second * second.by_gate);
            up[pair] = pack(d_first * first.by_up, d_second * second.by_up);
            hidden[pair] = pack(first.value, second.value);
            if (DROPOUT && THIN_PRODUCTS) hidden[pair] = term.mask.applied(hidden[pair], pair);
        }
    }
    UNROLL for (int block = 0; block < CHUNK / 16; block++) {
        store_fragment(chunk_of(GATE) + offset(block), gate + 4 * block);
        store_fragment(chunk_of(UP) + offset(block), up + 4 * block);
        if (RANK) store_fragment(chunk_of(HIDDEN) + offset(block), hidden + 4 * block);
    }
}

using Thin = float[SLICE / 2];  // A warpgroup's sums for 64 rows of a slice.

INLINE void clear_all(Thin (&sums)[2][HALVES]) {
    UNROLL for (int index = 0; index < 2 * HALVES; index++) clear(sums[index / HALVES][index % HALVES]);
}

// Each chunk's transpose times its `low` makes `by_column`, and gate's and up's times their `b` add to `by_row`.
INLINE void thin_products(Thin (&by_column)[3], Thin (&by_row)[2][HALVES]) {
    UNROLL for (int matrix = 0; matrix < 3; matrix++) clear(by_column[matrix]);
    u64 first_chunk = descriptor<ROW_BYTES>(chunk_of(0));
    u64 first_low = descriptor<SLICE_ROW_BYTES>(low_of(0));
    auto wide = [&](int matrix, int bytes) { return advanced(first_chunk, matrix * CHUNK_BYTES + bytes); };
    auto thin = [&](int start, int row) { return advanced(first_low, start + row * SLICE_ROW_BYTES); };
    begin_products();
    UNROLL for (int row = 0; row < TILE_ROWS; row += 16) {
        UNROLL for (int matrix = 0; matrix < 3; matrix++) {
            wgmma<1, 1>(by_column[matrix], wide(matrix, row * ROW_BYTES), thin(matrix * LOW_BYTES, row));
        }
    }
    UNROLL for (int column = 0; column < CHUNK; column += 16) {
        UNROLL for (int matrix = 0; matrix < 2; matrix++) {
            u64 right = thin(3 * LOW_BYTES + matrix * B_BYTES, column);
            UNROLL for (int half = 0; half < HALVES; half++) {
                u64 left = wide(matrix, half * 64 * ROW_BYTES + 2 * column);
                wgmma<0, 1>(by_row[matrix][half], left, right);
            }
        }
    }
    commit_products();
    wait_for_products<0>();
    UNROLL for (int matrix = 0; matrix < 3; matrix++) pin(by_column[matrix]);
    UNROLL for (int matrix = 0; matrix < 2; matrix++) {
        UNROLL for (int half = 0; half < HALVES; half++) pin(by_row[matrix][half]);
    }
}

// Calls `add(row, rank, value, next rank's value)` for this thread's sums that lie inside a matrix of `rows`.
template <typename Add>
INLINE void for_each_pair(const Thin& sums, int first_row, int rows, int slice, Add add) {
    UNROLL for (int pair = 0; pair < SLICE / 4; pair++) {
        int row = first_row + warp_row(0) + pair % 2 * 8 + lane() / 4;
        int rank = slice * SLICE + pair / 2 * 8 + lane() % 4 * 2;
        if (row < rows && rank < RANK) add(row, rank, sums[2 * pair], sums[2 * pair + 1]);
    }
}

// The five float32 gradients are added to.
KERNEL gate_up_backward_matmul(
    MAP d_out, MAP down_weight, MAP d_down_low, MAP down_a, MAP gate, MAP up, MAP d_gate, MAP d_up,
    MAP gate_low, MAP up_low, MAP d_down_low_slices, MAP gate_b, MAP up_b, MAP hidden, MaskedTerm masked,
    float* d_gate_low, float* d_gate_b, float* d_up_low, float* d_up_b, float* d_down_a,
    int low_stride, float scale, int rows, int columns, int depth, int counter
) {
    auto load_thin = [&](int row, int column, int slice) {
        load_box(low_of(GATE), gate_low, row, slice * SLICE, epilogue_barrier());
        load_box(low_of(UP), up_low, row, slice * SLICE, epilogue_barrier());
        load_box(low_of(HIDDEN), d_down_low_slices, row, slice * SLICE, epilogue_barrier());
        load_box(b_of(GATE), gate_b, column, slice * SLICE, epilogue_barrier());
        load_box(b_of(UP), up_b, column, slice * SLICE, epilogue_barrier());
    };
    auto add_by_column = [&](Thin (&sums)[3], int column, int slice) {
        UNROLL for (int matrix = 0; matrix < 2; matrix++) {
            for_each_pair(sums[matrix], column, columns, slice, [&](int at, int rank, float first, float second) {
                add_atomically((matrix == GATE ? d_gate_b : d_up_b) + at * RANK + rank, scale * first, scale * second);
            });
        }
        for_each_pair(sums[HIDDEN], column, columns, slice, [&](int at, int rank, float first, float second) {
            add_atomically(d_down_a + rank * columns + at, first);
            add_atomically(d_down_a + (rank + 1) * columns + at, second);
        });
    };
    auto add_by_row = [&](Thin (&sums)[2][HALVES], int row, int slice) {
        UNROLL for (int matrix = 0; matrix < 2; matrix++) {
            float* d_low = matrix == GATE ? d_gate_low : d_up_low;
            UNROLL for (int half = 0; half < HALVES; half++) {
                Thin& part = sums[matrix][half];
                for_each_pair(part, row + 64 * half, rows, slice, [&](int at, int rank, float first, float second) {
                    add_atomically(d_low + at * low_stride + rank, scale * first, scale * second);
                });
            }
        }
    };
    auto epilogue = [&](Sums& sums, Tile tile, int number) {
        u32 d_hidden[HALVES][COLUMNS / 4];  // Rounding frees half of the registers.
        UNROLL for (int half = 0; half < HALVES; half++) {
            UNROLL for (int pair = 0; pair < COLUMNS / 4; pair++) {
                d_hidden[half][pair] = pack(sums[half][2 * pair], sums[half][2 * pair + 1]);
            }
        }
        int loads = number * CHUNKS * max(1, SLICES);
        Thin by_row[2][HALVES];
        clear_all(by_row);
        _Pragma("unroll 1") for (int chunk = 0; chunk < CHUNKS; chunk++) {
            int column = tile.column + chunk * CHUNK;
            if (is_leader()) {
                barrier_expect(epilogue_barrier(), 2 * CHUNK_BYTES + THIN_BYTES);
                load_box(chunk_of(GATE), gate, tile.row, column, epilogue_barrier());
                load_box(chunk_of(UP), up, tile.row, column, epilogue_barrier());
                if (SLICES) load_thin(tile.row, column, 0);
            }
            barrier_wait(epilogue_barrier(), loads++ % 2);
            __syncwarp();
            UNROLL for (int half = 0; half < HALVES; half++) {
                TermRows term = {};
                if (DROPOUT) term = TermRows::at(masked, tile.row + warp_row(half), column, {rows, columns});
                through_activation(d_hidden[half], half, term);
                // Registers have no index, so the next chunk moves up.
                UNROLL for (int pair = 0; pair < (COLUMNS - CHUNK) / 4; pair++) {
                    d_hidden[half][pair] = d_hidden[half][pair + CHUNK / 4];
                }
            }
            fence_shared();
            meet(IN_EPILOGUE, WARPGROUP);
            if (is_leader()) {
                store_box(d_gate, tile.row, column, chunk_of(GATE));
                store_box(d_up, tile.row, column, chunk_of(UP));
                if (RANK && !THIN_PRODUCTS) store_box(hidden, tile.row, column, chunk_of(HIDDEN));
            }
            __syncwarp();
            _Pragma("unroll 1") for (int slice = 0; slice < SLICES; slice++) {
                if (slice) {
                    meet(IN_EPILOGUE, WARPGROUP);
                    if (is_leader()) {
                        barrier_expect(epilogue_barrier(), THIN_BYTES);
                        load_thin(tile.row, column, slice);
                    }
                    barrier_wait(epilogue_barrier(), loads++ % 2);
                    __syncwarp();
                }
                if (SLICES > 1) clear_all(by_row);  // A single slice is summed over the tile's chunks.
                Thin by_column[3];
                thin_products(by_column, by_row);
                add_by_column(by_column, column, slice);
                if (SLICES > 1 || chunk == CHUNKS - 1) add_by_row(by_row, tile.row, slice);
            }
            wait_for_stores<0>();
            meet(IN_EPILOGUE, WARPGROUP);
        }
    };
    Factors products[] = {{d_out, down_weight, depth}, {d_down_low, down_a, TERM_DEPTH}};
    run_matmul({rows, columns}, counter, products, epilogue);
}
