// The bare matmul, to hold against cuBLAS.

#define TILE_WIDTH COLUMNS
#define TERM_DEPTH 0

#include "pipeline.cuh"

KERNEL matmul(MAP left, MAP right, MAP out, int rows, int columns, int depth) {
    Factors factors = {left, right, block_in_cluster() * COLUMNS / 2, 0};
    Outlet outlet;
    run_matmul({rows, columns, depth}, factors, factors, [&](Sums& sums, Tile tile, int) {
        UNROLL for (int half = 0; half < HALVES; half++) {
            UNROLL for (int column = 0; column < COLUMNS; column += 32) {
                const float* block = sums[half] + column / 2;
                u32 pairs[8];
                UNROLL for (int pair = 0; pair < 8; pair++) pairs[pair] = pack(block[2 * pair], block[2 * pair + 1]);
                outlet.store(out, tile.row + warp_row(half), tile.column + column, pairs);
            }
        }
    });
}
