// As much of cuBLASLt as `blas.rs` calls, in NVIDIA's form only. Its matrices run down columns.
//
// It has no algorithm for an operand that is off a 16-byte boundary, so that tests take the other route too.
#include <initializer_list>

#include <ow/numbers.cuh>

#if OW_PTX
namespace {

struct Matrix {
    int type;
    u64 rows, columns;
    i64 pitch;

    f32 read(const void* data, u64 index) const {
        return type == 0 ? ((const f32*)data)[index] : type == 2 ? widen(((const f16*)data)[index]) : widen(((const bf16*)data)[index]);
    }

    void write(void* data, u64 index, f32 value) const {
        if (type == 0) ((f32*)data)[index] = value;
        else ((u16*)data)[index] = type == 2 ? narrow<f16>(value).bits : narrow<bf16>(value).bits;
    }
};

// An operation or a preference, by the numbers of its attributes.
struct Attributes {
    u64 at[9];
};

constexpr int TRANSPOSE_A = 3, EPILOGUE = 7, BIAS = 8, ALIGNMENT_OF_A = 5, INVALID = 7;

int set(Attributes* attributes, int index, const void* value, size_t bytes) { return memcpy(&attributes->at[index], value, bytes), 0; }

}  // namespace

extern "C" {

int cublasLtCreate(void** handle) { return *handle = nullptr, 0; }
int cublasLtMatmulDescCreate(Attributes** to, int compute, int) { return *to = new Attributes{}, compute == 68 ? 0 : INVALID; }
int cublasLtMatmulPreferenceCreate(Attributes** to) { return *to = new Attributes{}, 0; }
int cublasLtMatmulDescDestroy(Attributes* old) { return delete old, 0; }
int cublasLtMatmulPreferenceDestroy(Attributes* old) { return delete old, 0; }
int cublasLtMatrixLayoutDestroy(Matrix* old) { return delete old, 0; }
int cublasLtMatmulDescSetAttribute(Attributes* of, int index, const void* value, size_t bytes) { return set(of, index, value, bytes); }
int cublasLtMatmulPreferenceSetAttribute(Attributes* of, int index, const void* value, size_t bytes) { return set(of, index, value, bytes); }

int cublasLtMatrixLayoutCreate(Matrix** to, int type, u64 rows, u64 columns, i64 pitch) {
    return *to = new Matrix{type, rows, columns, pitch}, 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, Attributes* preference, int, void*, int* found) {
    *found = preference->at[ALIGNMENT_OF_A] >= 16;
    return 0;
}

int cublasLtMatmul(void*, Attributes* operation, const f32* alpha, const void* left, Matrix* a, const void* right, Matrix* b,
                   const f32* beta, const void*, Matrix*, void* out, Matrix* d, void*, void* workspace, size_t, void*) {
    bool transposed = operation->at[TRANSPOSE_A];
    bool fits = (transposed ? a->columns : a->rows) == d->rows && (transposed ? a->rows : a->columns) == b->rows && b->columns == d->columns;
    for (Matrix* matrix : {a, b, d}) fits &= matrix->pitch >= i64(matrix->rows);
    if (!fits || a->type != b->type || *beta != 0 || uintptr_t(workspace) % 256) return INVALID;
    for (u64 column = 0; column < d->columns; column++) {
        for (u64 row = 0; row < d->rows; row++) {
            f32 sum = 0;
            for (u64 k = 0; k < b->rows; k++) {
                sum += a->read(left, transposed ? row * a->pitch + k : k * a->pitch + row) * b->read(right, column * b->pitch + k);
            }
            f32 bias = operation->at[EPILOGUE] == 4 ? d->read((const void*)operation->at[BIAS], row) : 0;
            d->write(out, column * d->pitch + row, *alpha * sum + bias);
        }
    }
    return 0;
}
}
#endif
