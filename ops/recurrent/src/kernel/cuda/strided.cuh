// Reading a `Strided` tensor.
#pragma once

#include <ow/any_float.cuh>
#include <ow/tensors.cuh>

#include <recurrent.h>

OW_DEVICE u8* address(const Strided& tensor, i64 a, i64 b = 0, i64 c = 0, i64 d = 0) {
    const i64* strides = tensor.strides;
    return reinterpret_cast<u8*>(tensor.data + a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3]);
}

OW_DEVICE AnyFloat load_number(const Strided& tensor, i64 a, i64 b = 0) { return AnyFloat::load(address(tensor, a, b), tensor.dtype); }

// It is zero if the tensor is absent.
OW_DEVICE f32 number_at(const Strided& tensor, i64 a, i64 b = 0) {
    return tensor.data ? load_number(tensor, a, b).widened(tensor.dtype) : 0;
}
