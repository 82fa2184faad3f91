/* Statuses, data types, formats and error text. */
#ifndef OPWRIGHT_ACL_BASE_H
#define OPWRIGHT_ACL_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int aclError;

#define ACL_SUCCESS 0
#define ACL_ERROR_NONE 0
#define ACL_ERROR_INVALID_PARAM 100000
#define ACL_ERROR_UNINITIALIZE 100001
#define ACL_ERROR_REPEAT_INITIALIZE 100002
#define ACL_ERROR_RT_PARAM_INVALID 107000
#define ACL_ERROR_RT_INVALID_DEVICEID 107001
#define ACL_ERROR_RT_CONTEXT_NULL 107002
#define ACL_ERROR_BAD_ALLOC 200000
#define ACL_ERROR_API_NOT_SUPPORT 200001
#define ACL_ERROR_RT_MEMORY_ALLOCATION 207001
#define ACL_ERROR_INTERNAL_ERROR 500000
#define ACL_ERROR_RT_STREAM_SYNC_TIMEOUT 507046

/* From aclrtCreateStream, or null for the default stream of the calling thread's device. */
typedef void* aclrtStream;
typedef void* aclrtContext;

/* The bits of an IEEE binary16 number. */
typedef uint16_t aclFloat16;

/* Operators compute on the first nine, and a few of CANN's take ACL_UINT64 or ACL_INT4. A descriptor may have any. */
typedef enum aclDataType {
    ACL_FLOAT = 0,
    ACL_FLOAT16 = 1,
    ACL_BF16 = 27,
    ACL_INT8 = 2,
    ACL_UINT8 = 4,
    ACL_INT16 = 6,
    ACL_INT32 = 3,
    ACL_INT64 = 9,
    ACL_BOOL = 12,

    ACL_DT_UNDEFINED = -1,
    ACL_UINT16 = 7,
    ACL_UINT32 = 8,
    ACL_UINT64 = 10,
    ACL_DOUBLE = 11,
    ACL_STRING = 13,
    ACL_COMPLEX64 = 16,
    ACL_COMPLEX128 = 17,
    ACL_INT4 = 29,
    ACL_UINT1 = 30,
    ACL_COMPLEX32 = 33,
    ACL_HIFLOAT8 = 34,
    ACL_FLOAT8_E5M2 = 35,
    ACL_FLOAT8_E4M3FN = 36,
    ACL_FLOAT8_E8M0 = 37,
    ACL_FLOAT6_E3M2 = 38,
    ACL_FLOAT6_E2M3 = 39,
    ACL_FLOAT4_E2M1 = 40,
    ACL_FLOAT4_E1M2 = 41
} aclDataType;

/* The first eight only label the axes, and operators treat them alike. Of the others, a few of CANN's
 * operators take ACL_FORMAT_FRACTAL_NZ. */
typedef enum aclFormat {
    ACL_FORMAT_ND = 2,
    ACL_FORMAT_NC = 35,
    ACL_FORMAT_NCL = 47,
    ACL_FORMAT_NCHW = 0,
    ACL_FORMAT_NHWC = 1,
    ACL_FORMAT_HWCN = 16,
    ACL_FORMAT_NCDHW = 30,
    ACL_FORMAT_NDHWC = 27,

    ACL_FORMAT_UNDEFINED = -1,
    ACL_FORMAT_NC1HWC0 = 3,
    ACL_FORMAT_FRACTAL_Z = 4,
    ACL_FORMAT_NC1HWC0_C04 = 12,
    ACL_FORMAT_FRACTAL_NZ = 29,
    ACL_FORMAT_NDC1HWC0 = 32,
    ACL_FRACTAL_Z_3D = 33,
    ACL_FORMAT_FRACTAL_NZ_C0_16 = 50,
    ACL_FORMAT_FRACTAL_NZ_C0_32 = 51,
    ACL_FORMAT_FRACTAL_NZ_C0_2 = 52,
    ACL_FORMAT_FRACTAL_NZ_C0_4 = 53,
    ACL_FORMAT_FRACTAL_NZ_C0_8 = 54
} aclFormat;

/* Bytes in one element, or 0 for a type that has no whole number of them. */
size_t aclDataTypeSize(aclDataType dataType);

/* Rounds to nearest, ties to even. */
aclFloat16 aclFloatToFloat16(float value);
float aclFloat16ToFloat(aclFloat16 value);

/*
 * Takes the calling thread's pending errors: one a line, newest first, at most 16. With none pending
 * it returns null. The text lasts until the thread calls this function again.
 */
const char* aclGetRecentErrMsg(void);

#ifdef __cplusplus
}
#endif

#endif
