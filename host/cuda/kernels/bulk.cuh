// Hopper's copy engine (TMA), which moves whole tiles to shared memory.

// A reusable barrier in shared memory that the copy engine can signal.
struct MBarrier {
    u64 state;

    DEVICE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    DEVICE void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    // Waits until the barrier has completed `phase` + 1 times.
    DEVICE void await(u32 phase) {
        u32 passed;
        do {
            asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                         : "=r"(passed) : "r"(shared_address(this)), "r"(phase % 2) : "memory");
        } while (!passed);
    }
};

// Orders ordinary accesses to shared memory before the copy engine's.
DEVICE void fence_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// What is copied is read once, so it is the first to leave L2.
DEVICE void copy_bulk(void* to_shared, const void* from, u32 bytes, MBarrier& done) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(shared_address(to_shared)), "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(policy) : "memory");
}
