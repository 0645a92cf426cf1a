// A persistent matmul whose epilogue is the caller's: left @ right, plus an adapter's term as a few more steps.
//
// One thread copies both factors into a ring of stages, and two warpgroups multiply. The two blocks of a cluster work
// on tiles with the same columns. Each copies half of the right factor into both, which spares the L2 cache.
//
// The build or the including file defines:
//   PINGPONG    whether the warpgroups take whole tiles in turn, so that one runs its epilogue while the other has the
//               tensor cores. Otherwise each takes half of a tile's rows, which leaves registers for wider tiles.
//   COLUMNS     of a tile's sums
//   TRANSPOSED  whether the right factor is stored as depth x columns, as a weight is in the backward pass
//   TILE_WIDTH  the columns of the output between two tiles
//   TERM_DEPTH  the columns of the term's left factor, or 0
//   STAGES      of the ring

constexpr int WARPGROUP = 128;
constexpr int TILE_ROWS = 128;
constexpr int HALVES = PINGPONG ? 2 : 1;  // Of a tile's rows, for one warpgroup.
constexpr int STEP = 64;  // Of the depth. That many bfloat16 fill a row of the widest swizzle.
constexpr int ROW_BYTES = 2 * STEP;
constexpr int RIGHT_BOXES = (COLUMNS + 63) / 64;
constexpr int LEFT_BYTES = TILE_ROWS * ROW_BYTES;
constexpr int STAGE_BYTES = LEFT_BYTES + (TRANSPOSED ? RIGHT_BOXES * 64 : COLUMNS) * ROW_BYTES;
constexpr int SHARED_BYTES = 227 * 1024;
constexpr int BARRIER_BYTES = 1024;
constexpr int PIPELINE_BARRIERS = 2 * STAGES + 1;  // Each stage is full or empty, and the epilogue has one.
constexpr int EPILOGUE_BYTES = SHARED_BYTES - BARRIER_BYTES - STAGES * STAGE_BYTES;

// The numbers of barriers. A turn has one for each warpgroup.
enum { MATMUL_TURN = 1, EPILOGUE_TURN = 3, IN_EPILOGUE = 5 };

using Sums = float[HALVES][COLUMNS / 2];

struct Shape {
    int rows, columns;
};

struct Tile {
    int row, column;
};

// `right` has the half that this block copies, from `column_offset` in a tile. It meets `left` at `depth_offset`.
struct Factors {
    const TensorMap& left;
    const TensorMap& right;
    int depth, column_offset = 0, depth_offset = 0;
};

INLINE int block_in_cluster() { return blockIdx.x % 2; }

INLINE int lane() { return threadIdx.x % 32; }

// The value itself, which the compiler then knows to be the same in a warp.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

INLINE int warp_in_block() { return uniform(threadIdx.x / 32); }

INLINE u32 shared_memory() {
    extern __shared__ __align__(1024) char bytes[];
    return __cvta_generic_to_shared(bytes);
}

INLINE u32 epilogue_memory() { return shared_memory() + STAGES * STAGE_BYTES; }

INLINE u32 barrier_at(int index) { return epilogue_memory() + EPILOGUE_BYTES + 8 * index; }

INLINE u32 epilogue_barrier() { return barrier_at(2 * STAGES); }

// A place in the ring.
struct Stage {
    int index = 0, parity = 0;

    INLINE u32 left() const { return shared_memory() + index * STAGE_BYTES; }
    INLINE u32 right() const { return left() + LEFT_BYTES; }
    INLINE u32 full() const { return barrier_at(index); }
    INLINE u32 empty() const { return barrier_at(STAGES + index); }

    INLINE void next() {
        if (++index == STAGES) {
            index = 0;
            parity ^= 1;
        }
    }

    static INLINE Stage after(int steps) { return {steps % STAGES, steps / STAGES % 2}; }
};

#include "tiles.cuh"

INLINE void copy_factors(Factors factors, Tile tile, Stage& stage) {
    _Pragma("unroll 1") for (int start = 0; start < factors.depth; start += STEP, stage.next()) {
        barrier_wait(stage.empty(), stage.parity ^ 1);
        barrier_expect(stage.full(), STAGE_BYTES);
        load_box(stage.left(), factors.left, tile.row, start, stage.full());
        if (TRANSPOSED) {
            int half = block_in_cluster() * STEP / 2;
            UNROLL for (int box = 0; box < RIGHT_BOXES; box++) {
                u32 target = stage.right() + (box * STEP + half) * ROW_BYTES;
                multicast_box(target, factors.right, start + half, tile.column + box * 64, stage.full());
            }
        } else {
            u32 target = stage.right() + block_in_cluster() * COLUMNS / 2 * ROW_BYTES;
            int column = tile.column + factors.column_offset;
            multicast_box(target, factors.right, column, start - factors.depth_offset, stage.full());
        }
    }
}

template <int DEPTH>
INLINE void start_step(Sums& sums, Stage stage, int warpgroup) {
    u64 left = descriptor<ROW_BYTES>(stage.left() + (PINGPONG ? 0 : warpgroup * HALVES * 64 * ROW_BYTES));
    u64 right = descriptor<ROW_BYTES>(stage.right(), STEP * ROW_BYTES);
    barrier_wait(stage.full(), stage.parity);
    begin_products();
    UNROLL for (int start = 0; start < DEPTH; start += 16) {
        u64 right_part = advanced(right, start * (TRANSPOSED ? ROW_BYTES : 2));
        UNROLL for (int half = 0; half < HALVES; half++) {
            wgmma<0, TRANSPOSED>(sums[half], advanced(left, half * 64 * ROW_BYTES + start * 2), right_part);
        }
    }
    commit_products();
}

// Each warp tells both blocks, since both write to the stage.
INLINE void release(Stage stage) {
    if (lane() < 2) barrier_arrive(stage.empty(), lane());
}

INLINE void wait_for_turn(int turn, int warpgroup) { meet(turn + warpgroup, 2 * WARPGROUP); }

INLINE void end_turn(int turn, int warpgroup) { pass(turn + 1 - warpgroup, 2 * WARPGROUP); }

INLINE void multiply(Sums& sums, Stage stage, int steps, int warpgroup) {
    auto go_on = [&](auto start) {
        Stage before = stage;
        stage.next();
        start();
        wait_for_products<1>();
        release(before);
    };
    UNROLL for (int half = 0; half < HALVES; half++) clear(sums[half]);
    if (PINGPONG) wait_for_turn(MATMUL_TURN, warpgroup);
    start_step<STEP>(sums, stage, warpgroup);
    _Pragma("unroll 1") for (int step = 1; step < steps - (TERM_DEPTH > 0); step++) {
        go_on([&] { start_step<STEP>(sums, stage, warpgroup); });
    }
    if (TERM_DEPTH) go_on([&] { start_step<(TERM_DEPTH - 1) % STEP + 1>(sums, stage, warpgroup); });
    if (PINGPONG) end_turn(MATMUL_TURN, warpgroup);
    wait_for_products<0>();
    release(stage);
    UNROLL for (int half = 0; half < HALVES; half++) pin(sums[half]);
}

// Calls `epilogue(sums, tile, number)` in a warpgroup, for this block's tiles in the order of their numbers.
// The last of the products is the term.
template <int COUNT, typename Epilogue>
INLINE void run_matmul(Shape shape, int counter, const Factors (&products)[COUNT], Epilogue epilogue) {
    if (threadIdx.x == 0) {
        for (int index = 0; index < STAGES; index++) {
            barrier_init(Stage{index}.full(), 1);
            barrier_init(Stage{index}.empty(), 2 * 4 * (PINGPONG ? 1 : 2));
        }
        for (int number = 0; number < QUEUE; number++) barrier_init(queue_barrier(number), 1);
        barrier_init(epilogue_barrier(), 1);
        fence_shared();
    }
    meet_cluster();
    int warpgroup = warp_in_block() / 4;
    Tile tile;
    if (warpgroup == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        Stage stage;
        for (int number = 0; threadIdx.x == 2 * WARPGROUP; number++) {
            take_tile(shape, number, counter);
            if (!find_tile(shape, wait_for_tile(number), tile)) break;
            UNROLL for (int index = 0; index < COUNT; index++) copy_factors(products[index], tile, stage);
        }
        __syncwarp();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        int steps = 0;
        UNROLL for (int index = 0; index < COUNT; index++) steps += (products[index].depth + STEP - 1) / STEP;
        if (PINGPONG && warpgroup == 1) {
            end_turn(MATMUL_TURN, warpgroup);
            end_turn(EPILOGUE_TURN, warpgroup);
        }
        for (int number = 0; find_tile(shape, uniform(wait_for_tile(number)), tile); number++) {
            if (PINGPONG && number % 2 != warpgroup) continue;
            Sums sums;
            multiply(sums, Stage::after(number * steps), steps, warpgroup);
            if (PINGPONG) wait_for_turn(EPILOGUE_TURN, warpgroup);
            else tile.row += warpgroup * HALVES * 64;
            epilogue(sums, tile, number);
            if (PINGPONG) end_turn(EPILOGUE_TURN, warpgroup);
        }
        wait_for_stores<0>();
    }
    meet_cluster();  // The other block still arrives at this one's barriers.
}

#define KERNEL extern "C" __global__ __cluster_dims__(2) __launch_bounds__(3 * WARPGROUP, 1) void

// A warp's way out for 16 x 32 blocks, through shared memory of its own.
struct Outlet {
    static constexpr int BLOCK_BYTES = 16 * 32 * 2;
    static constexpr int SLOTS = EPILOGUE_BYTES / 8 / BLOCK_BYTES;
    int slot = 0;

    INLINE void store(const TensorMap& map, int row, int column, const u32* two_fragments) {
        u32 block = epilogue_memory() + (warp_in_block() * SLOTS + slot) * BLOCK_BYTES;
        slot = (slot + 1) % SLOTS;
        wait_for_stores<SLOTS - 1>();
        __syncwarp();
        int own_row = lane() % 16;
        UNROLL for (int side = 0; side < 2; side++) {
            int swizzled = (2 * side + lane() / 16) ^ (own_row / 2 % 4);
            store_fragment(block + own_row * 64 + swizzled * 16, two_fragments + 4 * side);
        }
        fence_shared();
        __syncwarp();
        if (lane() == 0) store_box(map, row, column, block);
    }
};

// Where this warp's 16 rows of that half begin in a tile.
INLINE int warp_row(int half) { return half * 64 + warp_in_block() % 4 * 16; }
