/* Groups of ranks within one process, for CANN's collectives. After a failure, aclGetRecentErrMsg has the cause. */
#ifndef OPWRIGHT_HCCL_H
#define OPWRIGHT_HCCL_H

#include "acl/acl.h"
#include "hccl/hccl_types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Makes a group in which comms[i] is rank i. The devices must differ. */
HcclResult HcclCommInitAll(uint32_t ndev, int32_t* devices, HcclComm* comms);

/* Writes the name that operators take, in at most 128 bytes. Each rank has its own, for this process. */
HcclResult HcclGetCommName(HcclComm comm, char* name);

/* Waits for nobody. The rank leaves once its executors are gone, and any that wait for it then fail. */
HcclResult HcclCommDestroy(HcclComm comm);

#ifdef __cplusplus
}
#endif

#endif
