// Runs one block at a time, with a fiber for each of its threads.
#pragma once

struct Dim {
    unsigned x, y, z;
};
extern Dim threadIdx, blockIdx, blockDim, gridDim;

constexpr unsigned SHARED_BYTES = 227 << 10;
// Dynamic shared memory. An address in the shared space counts from its start.
extern unsigned char shared_memory[SHARED_BYTES];

void run_grid(void (*thread)(void**), void** parameters, Dim grid, Dim block, unsigned shared_bytes);
[[noreturn]] void fail(const char* cause);

// Waits for the warp's other live lanes, and calls `combine` once with what each brought. A lane
// that has exited brings null.
void meet_warp(void* own, void (*combine)(void* const* lanes));
// Waits for `count` threads, or with 0 for all that are alive. Returns whether any set `flag`.
bool meet_block(unsigned barrier, unsigned count, bool flag);
// Lets the other threads run.
void spin();

// A copy lands only when it is awaited, so a missing wait shows.
void queue_copy(void* to, const void* from);
void commit_queued();
void land_queued(unsigned pending_groups);

// The tensor cores, with the operands of `mma.m16n8k16` and `wgmma.m64nNk16`.
void warp_mma(float* sums, const unsigned* a, unsigned b0, unsigned b1);
void warp_wgmma(float* sums, int count, const unsigned* a, unsigned long long descriptor);
