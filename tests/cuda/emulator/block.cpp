#include "block.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

Dim threadIdx, blockIdx, blockDim, gridDim;
alignas(1024) unsigned char shared_memory[SHARED_BYTES];

// swapcontext would make a system call each time.
extern "C" void switch_stack(void** save, void* load);
asm(R"(.text
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi); mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax; jmp *%rax)");

namespace {

constexpr size_t STACK_BYTES = (64 << 10) + 192;  // No power of two, which would crowd the cache.

struct Copy {
    void* to;
    const void* from;
    unsigned group;
};

struct Fiber {
    void* stack;
    bool is_alive;
    const unsigned* awaited;  // It sleeps while this equals `seen`.
    unsigned seen, groups;
    std::vector<Copy> copies;
};

struct Warp {
    unsigned alive, arrived, round;
    void* lanes[32];
    void (*combine)(void* const*);
};

struct Barrier {
    unsigned count, arrived, round;
    bool flag, result;
};

Fiber fibers[1024];
Warp warps[32];
Barrier barriers[16];
unsigned alive;
bool has_progressed;
void* scheduler;
void (*body)(void**);
void** arguments;

void sleep_on(const unsigned* round) {
    Fiber& own = fibers[threadIdx.x];
    own.awaited = round, own.seen = *round;
    switch_stack(&own.stack, scheduler);
}

bool release(Warp& warp) {
    if (!warp.arrived || warp.arrived < warp.alive) return false;
    warp.combine(warp.lanes);
    warp.arrived = 0, warp.round++;
    return has_progressed = true;
}

bool release(Barrier& barrier) {
    if (!barrier.arrived || barrier.arrived < (barrier.count ? barrier.count : alive)) return false;
    barrier.result = barrier.flag, barrier.flag = false, barrier.arrived = 0, barrier.round++;
    return has_progressed = true;
}

void start() {
    body(arguments);
    Warp& warp = warps[threadIdx.x / 32];
    fibers[threadIdx.x].is_alive = false, warp.lanes[threadIdx.x % 32] = nullptr;
    alive--, warp.alive--, has_progressed = true;
    release(warp), release(barriers[0]);
    spin();
}

// Each warp runs as far ahead as it can, and blocks take their warps in alternating order. Both
// make a missing barrier show.
void run_block(bool is_reversed) {
    static char* stacks = (char*)mmap(nullptr, 1024 * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned threads = alive = blockDim.x, count = (threads + 31) / 32;
    for (unsigned thread = 0; thread < threads; thread++) {
        Fiber& fiber = fibers[thread];
        void** top = (void**)(stacks + (thread + 1) * STACK_BYTES);
        top[-2] = (void*)start;
        fiber.stack = top - 8, fiber.is_alive = true, fiber.awaited = nullptr, fiber.groups = 0;
        fiber.copies.clear();
    }
    for (unsigned warp = 0; warp < count; warp++) warps[warp] = {std::min(threads - 32 * warp, 32u)};
    for (unsigned idle = 0; alive; idle++) {
        if (idle > 10000) fail("its threads wait for each other");
        for (unsigned turn = 0; turn < count; turn++) {
            unsigned first = 32 * (is_reversed ? count - 1 - turn : turn);
            do {
                has_progressed = false;
                for (unsigned thread = first; thread < std::min(first + 32, threads); thread++) {
                    Fiber& fiber = fibers[thread];
                    if (!fiber.is_alive || (fiber.awaited && *fiber.awaited == fiber.seen)) continue;
                    fiber.awaited = nullptr, threadIdx.x = thread;
                    switch_stack(&scheduler, fiber.stack);
                }
                if (has_progressed) idle = 0;
            } while (has_progressed);
        }
    }
}

}  // namespace

void run_grid(void (*thread)(void**), void** parameters, Dim grid, Dim block, unsigned shared_bytes) {
    static unsigned blocks = 0;
    body = thread, arguments = parameters, gridDim = grid, blockDim = block;
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) {
                unsigned poisoned = std::min(shared_bytes + 256, SHARED_BYTES);
                memset(shared_memory, 0xff, poisoned);  // NaN, in F16 and F32.
                run_block(blocks++ % 2);
                if (std::any_of(shared_memory + shared_bytes, shared_memory + poisoned, [](auto byte) { return byte != 0xff; }))
                    fail("it wrote past its shared memory");
            }
}

void meet_warp(void* own, void (*combine)(void* const*)) {
    Warp& warp = warps[threadIdx.x / 32];
    if (warp.arrived && warp.combine != combine) fail("a warp's lanes are at different instructions");
    warp.lanes[threadIdx.x % 32] = own, warp.combine = combine, warp.arrived++;
    if (!release(warp)) sleep_on(&warp.round);
}

bool meet_block(unsigned number, unsigned count, bool flag) {
    Barrier& barrier = barriers[number];
    barrier.count = count, barrier.flag |= flag, barrier.arrived++;
    if (!release(barrier)) sleep_on(&barrier.round);
    return barrier.result;
}

void spin() { switch_stack(&fibers[threadIdx.x].stack, scheduler); }

void queue_copy(void* to, const void* from) {
    if (((size_t)to | (size_t)from) % 16) fail("a copy is misaligned");
    fibers[threadIdx.x].copies.push_back({to, from, fibers[threadIdx.x].groups});
}

void commit_queued() { fibers[threadIdx.x].groups++; }

void land_queued(unsigned pending_groups) {
    Fiber& own = fibers[threadIdx.x];
    auto copy = own.copies.begin();
    for (; copy != own.copies.end() && copy->group + pending_groups < own.groups; copy++) memcpy(copy->to, copy->from, 16);
    own.copies.erase(own.copies.begin(), copy);
}
