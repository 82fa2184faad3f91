/* What every operator's header needs. After any status but success, aclGetRecentErrMsg has the cause. */
#ifndef OPWRIGHT_ACLNN_BASE_H
#define OPWRIGHT_ACLNN_BASE_H

#include "aclnn/acl_meta.h"

#define ACLNN_SUCCESS 0
/* A pointer that is required is null. */
#define ACLNN_ERR_PARAM_NULLPTR 161001
/* A dtype, shape, option, index, overlap or workspace size is refused. */
#define ACLNN_ERR_PARAM_INVALID 161002
/* The stream is not a live one, or another rank of a group has died, is late or has refused the call. */
#define ACLNN_ERR_RUNTIME_ERROR 361001
/* The executor is not a live one, or the library has a fault. */
#define ACLNN_ERR_INNER 561000
/* A function that works on an executor was given null. */
#define ACLNN_ERR_INNER_NULLPTR 561103
/* For programs that name them. Nothing returns these. */
#define ACLNN_ERR_INNER_INFERSHAPE_ERROR 561001
#define ACLNN_ERR_INNER_TILING_ERROR 561002
#define ACLNN_ERR_INNER_FIND_KERNEL_ERROR 561003
#define ACLNN_ERR_INNER_CREATE_EXECUTOR 561101
#define ACLNN_ERR_INNER_NOT_TRANS_EXECUTOR 561102

#ifdef __cplusplus
extern "C" {
#endif

/* Operators need no setting up, so both only succeed. */
aclnnStatus aclnnInit(const char* configPath);
aclnnStatus aclnnFinalize(void);

#ifdef __cplusplus
}
#endif

/* True unless it is 0. It is as wide as every other member of an options struct. */
typedef int64_t owFlag;

/* An output that the caller is to allocate. */
typedef struct owTensorSpec {
    aclDataType dataType;
    uint64_t rank;
    int64_t dims[8];
    /* Its size when dense. */
    uint64_t bytes;
} owTensorSpec;

#endif
