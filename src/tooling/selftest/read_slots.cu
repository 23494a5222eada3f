// The self-test's stand-in for an expert's matrix product: it dawdles, then copies one plane of some slots.
// It stays within plain C, because the tests' fake driver compiles it for the CPU.

// Mirrors `ReadArguments` in stand_in.rs.
typedef struct {
    const int *slots;
    const unsigned char *array;
    unsigned char *out;
    unsigned long long plane_bytes;
    unsigned long long nanoseconds;
} ReadArguments;

#ifdef __cplusplus
static __device__ void dawdle(unsigned long long nanoseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start) : : "memory");
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) : : "memory");
    while (now - start < nanoseconds);
}

extern "C"
#endif
__global__ void read_slots(ReadArguments a) {
    dawdle(a.nanoseconds);
    for (unsigned long long at = threadIdx.x; at < a.plane_bytes; at += blockDim.x)
        a.out[blockIdx.x * a.plane_bytes + at] = a.array[a.slots[blockIdx.x] * a.plane_bytes + at];
}
