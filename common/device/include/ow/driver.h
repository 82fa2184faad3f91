// What only NVIDIA's driver offers. The runtime has loaded it by the time that these are called, and has the same
// numbers for their errors. The emulator has a file of the same name.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <ow/tensors.cuh>

namespace driver {

// Calls the driver's function of this name, which is looked up once.
template <class Function, class... Arguments>
int call(Function*& found, const char* name, Arguments... arguments) {
    Function* function = __atomic_load_n(&found, __ATOMIC_RELAXED);
    if (!function) {
        void* library = dlopen("libcuda.so.1", RTLD_LAZY);
        function = library ? reinterpret_cast<Function*>(dlsym(library, name)) : nullptr;
        __atomic_store_n(&found, function, __ATOMIC_RELAXED);
    }
    return function ? function(arguments...) : CUDA_ERROR_NOT_FOUND;
}

using Context = CUcontext;

inline int current_context(Context* to) {
    static decltype(cuCtxGetCurrent)* found;
    return call(found, "cuCtxGetCurrent", to);
}

inline int make_current(Context context) {
    static decltype(cuCtxSetCurrent)* found;
    return call(found, "cuCtxSetCurrent", context);
}

// Four axes of 16-bit elements, innermost first. Boxes are swizzled by 128 bytes, and are zero outside the tensor.
inline int map_tensor(TensorMap* to, void* data, const u64* extents, const u64* strides, const u32* box_extents) {
    static decltype(cuTensorMapEncodeTiled)* found;
    const u32 steps[4] = {1, 1, 1, 1};
    return call(found, "cuTensorMapEncodeTiled", reinterpret_cast<CUtensorMap*>(to), CU_TENSOR_MAP_DATA_TYPE_UINT16, 4u, data,
                extents, strides, box_extents, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace driver
