// The SoCs whose AI core is a cube core and two vector cores, each with a program of its own.
#pragma once

#define OW_ON_VECTOR KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY)
#define OW_ON_CUBE KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIC_ONLY)
#define OW_ON_MIXED KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2)

// In a mixed kernel, calls `body<T, HAS_CUBE, HAS_VECTOR>` with the units that this core has.
#define OW_WITH_UNITS(body, T, ...)                     \
    if ASCEND_IS_AIC body<T, true, false>(__VA_ARGS__); \
    if ASCEND_IS_AIV body<T, false, true>(__VA_ARGS__)

namespace ow {

constexpr u32 VECTORS_PER_CORE = 2;
// The mode of a flag between a cube core and both of its vector cores.
constexpr u8 WITHIN_AI_CORE = 2;

// These count once the core's results so far are in global memory. A cube core waits for both vector cores.
template <u16 FLAG>
OW_CORE void signal_vectors() { ac::CrossCoreSetFlag<WITHIN_AI_CORE, PIPE_FIX>(FLAG); }

template <u16 FLAG>
OW_CORE void signal_cube() { ac::CrossCoreSetFlag<WITHIN_AI_CORE, PIPE_MTE3>(FLAG); }

template <u16 FLAG>
OW_CORE void await_signal() { ac::CrossCoreWaitFlag<WITHIN_AI_CORE>(FLAG); }

}  // namespace ow
