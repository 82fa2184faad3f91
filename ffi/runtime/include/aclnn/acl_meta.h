/* Descriptors and executors. A constructor that fails returns null, and a destructor accepts null. */
#ifndef OPWRIGHT_ACL_META_H
#define OPWRIGHT_ACL_META_H

#include "acl/acl_base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t aclnnStatus;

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

/* Stops the second phase from freeing the executor, so that it can run again on the same addresses. */
aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor);
/* Frees an executor that is repeatable or has not run. */
aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor);

#ifdef __cplusplus
}
#endif

#endif
