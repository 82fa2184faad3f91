// What the real `driver.h` does, on the emulator's devices.
#pragma once

#include <ow/tensors.cuh>

namespace driver {

// One more than its device, or null.
using Context = void*;

inline int current_context(Context* to) { return *to = Context(intptr_t(emulator::thread_state().context + 1)), 0; }
inline int make_current(Context context) { return emulator::thread_state().context = intptr_t(context) - 1, 0; }

// It refuses what the manual of `cuTensorMapEncodeTiled` forbids.
inline int map_tensor(TensorMap* to, void* data, const u64* extents, const u64* strides, const u32* box_extents) {
    emulator::Map map = {static_cast<const u8*>(data), {}, {2}, box_extents[1]};
    bool suits = uintptr_t(to) % 128 == 0 && uintptr_t(data) % 16 == 0;
    suits &= box_extents[0] == 64 && box_extents[1] - 1 < 256 && box_extents[2] == 1 && box_extents[3] == 1;
    for (int axis = 0; axis < 4; axis++) {
        map.extents[axis] = extents[axis];
        if (axis > 0) map.strides[axis] = strides[axis - 1];
        suits &= extents[axis] - 1 < 1ull << 32 && (axis == 0 || (map.strides[axis] % 16 == 0 && map.strides[axis] < 1ull << 40));
    }
    static_assert(sizeof map <= sizeof *to);
    memcpy(to, &map, sizeof map);
    return !suits;
}

}  // namespace driver
