// Hopper's instructions, one function each. An address in shared memory is a u32.

using u32 = unsigned;
using u64 = unsigned long long;

struct alignas(64) TensorMap {
    u64 opaque[16];
};

#define INLINE __device__ __forceinline__
#define MAP const __grid_constant__ TensorMap
#define UNROLL _Pragma("unroll")

// Two bfloat16 numbers in one register.

INLINE u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

INLINE float first_of(u32 pair) { return __uint_as_float(pair << 16); }

INLINE float second_of(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

// Barriers in shared memory, which count both arrivals and the bytes of copies.

INLINE void barrier_init(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void barrier_expect(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// That address in one of the cluster's blocks.
INLINE u32 in_block(u32 address, int block) {
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(block));
    return remote;
}

INLINE void barrier_arrive(u32 barrier, int block) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, block)) : "memory");
}

// The barrier counts its bytes.
INLINE void send_word(u32 target, u32 word, u32 barrier, int block) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
        ::"r"(in_block(target, block)), "r"(word), "r"(in_block(barrier, block)) : "memory");
}

INLINE u32 load_word(u32 address) {
    u32 word;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
    return word;
}

INLINE void barrier_wait(u32 barrier, int parity) {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
        ::"r"(barrier), "r"(parity) : "memory");
}

// Barriers with a number.

INLINE void meet(int number, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory"); }

INLINE void pass(int number, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory"); }

INLINE void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Copies of a tensor map's box. What lies outside the matrix is read as zeros, and is not written.

INLINE void load_box(u32 target, const TensorMap& map, int row, int column, u32 barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
        ::"r"(target), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

// Into both blocks of the cluster.
INLINE void multicast_box(u32 target, const TensorMap& map, int row, int column, u32 barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3}], [%4], %5;"
        ::"r"(target), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"((unsigned short)3) : "memory");
}

INLINE void store_box(const TensorMap& map, int row, int column, u32 source) {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
        ::"l"(&map), "r"(column), "r"(row), "r"(source) : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until all but the latest of this thread's stores have read their shared memory.
template <int PENDING>
INLINE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// Between a thread's own accesses to shared memory and those of a copy or of wgmma.
INLINE void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A fragment is a warp's 16 x 16 block of bfloat16, in four registers a thread. Its order is that of an accumulator.

INLINE void load_fragment(u32* to, u32 address) {
    asm volatile(
        "ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

INLINE void store_fragment(u32 address, const u32* from) {
    asm volatile(
        "stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};"
        ::"r"(address), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
}

// Adds the product of a fragment and a 16 x 8 matrix.
INLINE void mma(float (&sums)[4], const u32* fragment, u32 upper, u32 lower) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3]), "r"(upper), "r"(lower));
}

INLINE void add_atomically(float* target, float value) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(target), "f"(value));
}

INLINE void add_atomically(float* target, float first, float second) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(target), "f"(first), "f"(second));
}

// wgmma. The instruction itself names every register of its accumulator, so build.py writes it for each width.

// Of a matrix that was copied in boxes with rows of ROW_BYTES. `between_boxes` counts only for a transposed one.
template <int ROW_BYTES>
INLINE u64 descriptor(u32 address, u32 between_boxes = 8 * ROW_BYTES) {
    constexpr u64 swizzle = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
    constexpr u64 between_eight_rows = 8 * ROW_BYTES;
    return swizzle << 62 | between_eight_rows >> 4 << 32 | between_boxes >> 4 << 16 | (address & 0x3ffff) >> 4;
}

INLINE u64 advanced(u64 descriptor, int bytes) { return descriptor + (bytes >> 4); }

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The compiler does not know that wgmma is asynchronous. This keeps it from moving a use of the sums across here.
template <int COUNT>
INLINE void pin(float (&sums)[COUNT]) {
    UNROLL for (int index = 0; index < COUNT; index++) asm volatile("" : "+f"(sums[index])::"memory");
}

template <int COUNT>
INLINE void clear(float (&sums)[COUNT]) {
    UNROLL for (int index = 0; index < COUNT; index++) sums[index] = 0;
    pin(sums);
}
