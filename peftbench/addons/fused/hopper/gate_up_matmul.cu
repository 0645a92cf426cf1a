// Gate and up with their adapters' terms, their activation, and its product with down's `a`.
// A tile's sums are the same columns of gate and then of up. The build defines RANK, TERM_DEPTH and DROPOUT.

#define TRANSPOSED 0
#define TILE_WIDTH (COLUMNS / 2)

#include "pipeline.cuh"
#include "activation.cuh"
#include "dropout.cuh"

constexpr int PAIRS = TILE_WIDTH / 4;  // Of a thread, in one half of the rows.

// Adds this tile's part of `hidden @ down_a.T`.
INLINE void shrink(const u32 (&hidden)[HALVES][PAIRS], Tile tile, Shape shape, const u32* down_a, float* down_low) {
    _Pragma("unroll 1") for (int first_rank = 0; first_rank < RANK; first_rank += 8) {
        const u32* own_row = down_a + (first_rank + lane() / 4) * (shape.columns / 2) + lane() % 4;
        float sums[HALVES][4] = {};
        UNROLL for (int block = 0; block < TILE_WIDTH / 16; block++) {
            int column = tile.column + 16 * block;
            u32 upper = column < shape.columns ? __ldg(own_row + column / 2) : 0;
            u32 lower = column + 8 < shape.columns ? __ldg(own_row + column / 2 + 4) : 0;
            UNROLL for (int half = 0; half < HALVES; half++) mma(sums[half], hidden[half] + 4 * block, upper, lower);
        }
        UNROLL for (int half = 0; half < HALVES; half++) {
            UNROLL for (int below = 0; below < 2; below++) {
                int row = tile.row + warp_row(half) + 8 * below + lane() / 4;
                float* target = down_low + row * RANK + first_rank + lane() % 4 * 2;
                if (row < shape.rows) add_atomically(target, sums[half][2 * below], sums[half][2 * below + 1]);
            }
        }
    }
}

// `low` is scaled, and up's columns of it begin at `up_offset`.
KERNEL gate_up_matmul(
    MAP x, MAP gate_weight, MAP up_weight, MAP low, MAP gate_b, MAP up_b, MAP gate, MAP up, MAP hidden,
    const u32* down_a, Dropout dropout, float* down_low, int up_offset, int rows, int columns, int depth, int counter
) {
    Shape shape = {rows, columns};
    bool copies_up = block_in_cluster();
    Factors products[] = {
        {x, copies_up ? up_weight : gate_weight, depth},
        {low, copies_up ? up_b : gate_b, TERM_DEPTH, 0, copies_up ? up_offset : 0},
    };
    Outlet outlet;
    run_matmul(shape, counter, products, [&](Sums& sums, Tile tile, int) {
        u32 hidden_pairs[HALVES][PAIRS];
        UNROLL for (int half = 0; half < HALVES; half++) {
            UNROLL for (int start = 0; start < PAIRS; start += 8) {
                u32 gate_pairs[8], up_pairs[8];
                UNROLL for (int pair = 0; pair < 8; pair++) {
                    const float* g = sums[half] + 2 * (start + pair);
                    const float* u = g + 2 * PAIRS;
                    gate_pairs[pair] = pack(g[0], g[1]);
                    up_pairs[pair] = pack(u[0], u[1]);
                    hidden_pairs[half][start + pair] = pack(activate(g[0], u[0]).value, activate(g[1], u[1]).value);
                }
                int row = tile.row + warp_row(half);
                int column = tile.column + 4 * start;
                outlet.store(gate, row, column, gate_pairs);
                outlet.store(up, row, column, up_pairs);
                outlet.store(hidden, row, column, hidden_pairs[half] + start);
            }
            if (DROPOUT) {
                Mask mask = Mask::at(dropout, tile.row + warp_row(half), tile.column);
                u32* pairs = hidden_pairs[half];
                UNROLL for (int pair = 0; pair < PAIRS; pair++) pairs[pair] = mask.applied(pairs[pair], pair);
            }
        }
        shrink(hidden_pairs, tile, shape, down_a, down_low);
    });
}
