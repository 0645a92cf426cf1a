// Which tiles a cluster works on. It takes a pair at a time from a counter, and has no fixed share: while another
// kernel holds its SMs, as NCCL's do, the other clusters do the work. The build defines STREAMS.

constexpr int BAND = 8;  // Pairs of tiles, one below the other.
constexpr int NOTICES = 16;  // A ring in shared memory, through which a cluster's threads learn of its pairs.
static_assert(NOTICES > STAGES + 2, "The copies can be a tile ahead for each stage, and each warpgroup has one.");

// A launch leaves its stream's counter at zero again.
__device__ u32 pairs_taken[STREAMS];

INLINE u32 notice_barrier(int number) { return barrier_at(2 * STAGES + 1 + number % NOTICES); }

INLINE u32 notice(int number) { return notice_barrier(number) + 8 * NOTICES; }

INLINE int pairs_down(Shape shape) { return (shape.rows + 2 * TILE_ROWS - 1) / (2 * TILE_ROWS); }

INLINE int pairs_across(Shape shape) { return (shape.columns + TILE_WIDTH - 1) / TILE_WIDTH; }

// The cluster's pair of that number. One thread of each block calls it, until no pair is left.
INLINE void take_pair(Shape shape, int number, int stream) {
    barrier_expect(notice_barrier(number), sizeof(u32));
    if (block_in_cluster()) return;
    u32 attempts = pairs_down(shape) * pairs_across(shape) + gridDim.x / 2;  // Each cluster's last one fails.
    u32 index = atomicInc(pairs_taken + stream, attempts - 1);
    UNROLL for (int block = 0; block < 2; block++) send_word(notice(number), index, notice_barrier(number), block);
}

INLINE int wait_for_pair(int number) {
    barrier_wait(notice_barrier(number), number / NOTICES % 2);
    return load_word(notice(number));
}

// This block's tile in the pair of that index, if there is one. A band stays in the L2 cache while all columns pass.
INLINE bool find_tile(Shape shape, int index, Tile& tile) {
    int down = pairs_down(shape);
    int across = pairs_across(shape);
    if (index >= down * across) return false;
    int first_pair = index / (BAND * across) * BAND;
    int height = min(BAND, down - first_pair);
    int in_band = index % (BAND * across);
    tile.row = (2 * (first_pair + in_band % height) + block_in_cluster()) * TILE_ROWS;
    tile.column = in_band / height * TILE_WIDTH;
    return true;
}
