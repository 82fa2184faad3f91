// Tells a channel's watchdog how far its stream has come, and poisons what an aborted transfer has left.
#include <ow/launch.cuh>

#include <device.h>

namespace {

struct Mark : Independent {
    using Params = MarkParams;
    static constexpr int THREADS = MARK_THREADS;

    static OW_DEVICE void run(const Params& p, Shared&) {
        auto* signals = reinterpret_cast<volatile u64*>(p.signals);
        if (__syncthreads_or(threadIdx.x == 0 && signals[FAILED])) {
            // Bytes of ones are NaN in every floating type.
            for (const auto& range : p.ranges) {
                for (u64 byte = threadIdx.x; byte < range[1]; byte += THREADS) reinterpret_cast<u8*>(range[0])[byte] = 0xff;
            }
        }
        if (threadIdx.x == 0) signals[p.signal] = signals[p.signal] + p.step;
    }
};

}  // namespace

OW_KERNEL(mark) { return entry<Mark>(); }
