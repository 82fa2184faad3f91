/* Descriptors and executors. A constructor that fails returns null, and a destructor accepts null. */
#ifndef OPWRIGHT_ACL_META_H
#define OPWRIGHT_ACL_META_H

#include "acl/acl_base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t aclnnStatus;

#ifndef OK
enum { OK = 0 };
#endif

typedef struct aclTensor aclTensor;
typedef struct aclScalar aclScalar;
typedef struct aclIntArray aclIntArray;
typedef struct aclFloatArray aclFloatArray;
typedef struct aclBoolArray aclBoolArray;
typedef struct aclTensorList aclTensorList;
typedef struct aclScalarList aclScalarList;
typedef struct aclOpExecutor aclOpExecutor;

/*
 * Describes host memory of any alignment, which it neither copies nor owns. Element (i, j, ...) is
 * offset + i * stride[0] + j * stride[1] + ... elements after tensorData. No number may be negative,
 * and the rank is at most 8. A null stride means dense rows. storageDims is only recorded, and may be
 * null. tensorData may be null if the tensor is empty, or is used only to infer outputs.
 */
aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType,
                           const int64_t* stride, int64_t offset, aclFormat format,
                           const int64_t* storageDims, uint64_t storageDimsNum, void* tensorData);
/* Makes an existing descriptor describe something else. */
aclnnStatus aclInitTensor(aclTensor* tensor, const int64_t* viewDims, uint64_t viewDimsNum,
                          aclDataType dataType, const int64_t* stride, int64_t offset, aclFormat format,
                          const int64_t* storageDims, uint64_t storageDimsNum, void* tensorData);
aclnnStatus aclDestroyTensor(const aclTensor* tensor);

/* These three return a new array, for free() or delete[]. */
aclnnStatus aclGetViewShape(const aclTensor* tensor, int64_t** values, uint64_t* count);
aclnnStatus aclGetViewStrides(const aclTensor* tensor, int64_t** values, uint64_t* count);
aclnnStatus aclGetStorageShape(const aclTensor* tensor, int64_t** values, uint64_t* count);

aclnnStatus aclGetViewOffset(const aclTensor* tensor, int64_t* offset);
aclnnStatus aclGetFormat(const aclTensor* tensor, aclFormat* format);
aclnnStatus aclGetDataType(const aclTensor* tensor, aclDataType* dataType);

/* The address before the offset. An executor keeps the one that it was planned with. */
aclnnStatus aclGetRawTensorAddr(const aclTensor* tensor, void** address);
aclnnStatus aclSetRawTensorAddr(aclTensor* tensor, void* address);

/* Scalars and arrays copy their values. */
aclScalar* aclCreateScalar(void* value, aclDataType dataType);
aclnnStatus aclDestroyScalar(const aclScalar* scalar);

aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t size);
aclnnStatus aclGetIntArraySize(const aclIntArray* array, uint64_t* size);
aclnnStatus aclDestroyIntArray(const aclIntArray* array);

aclFloatArray* aclCreateFloatArray(const float* values, uint64_t size);
aclnnStatus aclGetFloatArraySize(const aclFloatArray* array, uint64_t* size);
aclnnStatus aclDestroyFloatArray(const aclFloatArray* array);

aclBoolArray* aclCreateBoolArray(const bool* values, uint64_t size);
aclnnStatus aclGetBoolArraySize(const aclBoolArray* array, uint64_t* size);
aclnnStatus aclDestroyBoolArray(const aclBoolArray* array);

/* A list holds the handles that it is given. Destroying it destroys them too. */
aclTensorList* aclCreateTensorList(const aclTensor* const* values, uint64_t size);
aclnnStatus aclGetTensorListSize(const aclTensorList* list, uint64_t* size);
aclnnStatus aclDestroyTensorList(const aclTensorList* list);

aclScalarList* aclCreateScalarList(const aclScalar* const* values, uint64_t size);
aclnnStatus aclGetScalarListSize(const aclScalarList* list, uint64_t* size);
aclnnStatus aclDestroyScalarList(const aclScalarList* list);

/* Stops the second phase from freeing the executor, so that it can run again. */
aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor);
/* Frees an executor that is repeatable or has not run. */
aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor);

/*
 * These give one tensor of an executor, and the descriptor, another address for the runs that follow.
 * A descriptor that the call was planned with finds its own places, whatever the index. Any other must
 * describe the same shape, and the index then counts tensors in the order of the parameters: the inputs,
 * the outputs, or the inputs and then the outputs. Each member of a list counts, and so does a null.
 */
aclnnStatus aclSetInputTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor, void* addr);
aclnnStatus aclSetOutputTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor, void* addr);
aclnnStatus aclSetTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor, void* addr);

/* The same for member relativeIndex of a list. irIndex counts a whole list as one. */
aclnnStatus aclSetDynamicInputTensorAddr(aclOpExecutor* executor, size_t irIndex, size_t relativeIndex,
                                         aclTensorList* tensors, void* addr);
aclnnStatus aclSetDynamicOutputTensorAddr(aclOpExecutor* executor, size_t irIndex, size_t relativeIndex,
                                          aclTensorList* tensors, void* addr);
aclnnStatus aclSetDynamicTensorAddr(aclOpExecutor* executor, size_t irIndex, size_t relativeIndex,
                                    aclTensorList* tensors, void* addr);

/* Other names for those six. */
aclnnStatus AclSetInputTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor, void* addr);
aclnnStatus AclSetOutputTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor, void* addr);
aclnnStatus AclSetTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor, void* addr);
aclnnStatus AclSetDynamicInputTensorAddr(aclOpExecutor* executor, size_t irIndex, size_t relativeIndex,
                                         aclTensorList* tensors, void* addr);
aclnnStatus AclSetDynamicOutputTensorAddr(aclOpExecutor* executor, size_t irIndex, size_t relativeIndex,
                                          aclTensorList* tensors, void* addr);
aclnnStatus AclSetDynamicTensorAddr(aclOpExecutor* executor, size_t irIndex, size_t relativeIndex,
                                    aclTensorList* tensors, void* addr);

#ifdef __cplusplus
}
#endif

#endif
