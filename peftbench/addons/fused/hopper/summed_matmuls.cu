// The sum of up to three frozen products, an adapter's term, a bias and a residual.
// The build defines TRANSPOSED and TERM_DEPTH.

#define TILE_WIDTH COLUMNS

#include "pipeline.cuh"

// Adds a matrix of pairs to this thread's sums. A `stride` of 0 gives every row the same.
INLINE void add_matrix(Sums& sums, Tile tile, Shape shape, const u32* matrix, long stride) {
    UNROLL for (int half = 0; half < HALVES; half++) {
        UNROLL for (int below = 0; below < 2; below++) {
            int row = min(tile.row + warp_row(half) + 8 * below + lane() / 4, shape.rows - 1);
            const u32* own = matrix + row * stride + tile.column / 2 + lane() % 4;
            UNROLL for (int block = 0; block < COLUMNS / 8; block++) {
                u32 pair = tile.column + 8 * block < shape.columns ? __ldg(own + 4 * block) : 0;
                sums[half][4 * block + 2 * below] += first_of(pair);
                sums[half][4 * block + 2 * below + 1] += second_of(pair);
            }
        }
    }
}

KERNEL summed_matmuls(
    MAP left_0, MAP right_0, int depth_0, MAP left_1, MAP right_1, int depth_1, MAP left_2, MAP right_2, int depth_2,
    MAP low, MAP b, MAP out, const u32* bias, const u32* skip, int rows, int columns, int counter
) {
    Shape shape = {rows, columns};
    int offset = block_in_cluster() * COLUMNS / 2;
    Factors products[] = {
        {left_0, right_0, depth_0, offset},
        {left_1, right_1, depth_1, offset},
        {left_2, right_2, depth_2, offset},
        {low, b, TERM_DEPTH, offset},
    };
    Outlet outlet;
    run_matmul(shape, counter, products, [&](Sums& sums, Tile tile, int) {
        if (bias) add_matrix(sums, tile, shape, bias, 0);
        if (skip) add_matrix(sums, tile, shape, skip, columns / 2);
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
