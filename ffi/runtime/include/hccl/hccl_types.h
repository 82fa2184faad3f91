/* The types of hccl.h. */
#ifndef OPWRIGHT_HCCL_TYPES_H
#define OPWRIGHT_HCCL_TYPES_H

/* One rank's membership of a group. */
typedef void* HcclComm;

typedef enum HcclResult {
    HCCL_SUCCESS = 0,
    HCCL_E_PARA = 1,
    HCCL_E_PTR = 2,
    HCCL_E_MEMORY = 3,
    HCCL_E_INTERNAL = 4,
    HCCL_E_NOT_SUPPORT = 5,
    HCCL_E_NOT_FOUND = 6,
    HCCL_E_UNAVAIL = 7,
    HCCL_E_SYSCALL = 8,
    HCCL_E_TIMEOUT = 9
} HcclResult;

#endif
