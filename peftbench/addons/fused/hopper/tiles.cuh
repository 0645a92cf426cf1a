// The tile scheduler, a part of pipeline.cuh whose shared memory it uses. The build defines COUNTERS.
//
// A cluster tile is two tiles, one below the other. A cluster takes one at a time from a counter, and has no fixed
// share: while another kernel holds its SMs, as NCCL's do, the other clusters do the work.

constexpr int BAND = 8;  // Cluster tiles, one below the other.
constexpr int QUEUE = 16;  // Slots in shared memory, through which a cluster's threads get the indices of its tiles.
static_assert(QUEUE > STAGES + 2, "The copies can be a tile ahead for each stage, and each warpgroup has one.");
static_assert(8 * (PIPELINE_BARRIERS + 2 * QUEUE) <= BARRIER_BYTES);

// Each CUDA stream has a counter, which a launch leaves at zero again.
__device__ u32 tile_counters[COUNTERS];

INLINE u32 queue_barrier(int number) { return barrier_at(PIPELINE_BARRIERS + number % QUEUE); }

INLINE u32 queue_slot(int number) { return queue_barrier(number) + 8 * QUEUE; }

INLINE int cluster_tiles_down(Shape shape) { return (shape.rows + 2 * TILE_ROWS - 1) / (2 * TILE_ROWS); }

INLINE int cluster_tiles_across(Shape shape) { return (shape.columns + TILE_WIDTH - 1) / TILE_WIDTH; }

// The cluster's tile of that number. One thread of each block calls it, until none is left.
INLINE void take_tile(Shape shape, int number, int counter) {
    barrier_expect(queue_barrier(number), sizeof(u32));
    if (block_in_cluster()) return;
    u32 attempts = cluster_tiles_down(shape) * cluster_tiles_across(shape) + gridDim.x / 2;  // A cluster's last fails.
    u32 index = atomicInc(tile_counters + counter, attempts - 1);
    UNROLL for (int block = 0; block < 2; block++) send_word(queue_slot(number), index, queue_barrier(number), block);
}

INLINE int wait_for_tile(int number) {
    barrier_wait(queue_barrier(number), number / QUEUE % 2);
    return load_word(queue_slot(number));
}

// This block's half of that cluster tile, if there is one. A band stays in the L2 cache while all columns pass.
INLINE bool find_tile(Shape shape, int index, Tile& tile) {
    int down = cluster_tiles_down(shape);
    int across = cluster_tiles_across(shape);
    if (index >= down * across) return false;
    int band_top = index / (BAND * across) * BAND;
    int height = min(BAND, down - band_top);
    int in_band = index % (BAND * across);
    tile.row = (2 * (band_top + in_band % height) + block_in_cluster()) * TILE_ROWS;
    tile.column = in_band / height * TILE_WIDTH;
    return true;
}
