// Groups of ranks, for the operators that communicate. aclnnop/ow_group.h has the rules.
#ifndef OPWRIGHT_GROUP_HPP
#define OPWRIGHT_GROUP_HPP

#include <chrono>
#include <memory>

#include "aclnnop/ow_group.h"
#include "opwright/tensor.hpp"

namespace opwright {

// One rank's membership, which ends with the object. Operators take it as it is.
class Group {
public:
    using Seconds = std::chrono::duration<double>;

    // Joins the processes or threads of this machine and job that give the same name, through shared memory.
    static Group local(const std::string& name, std::int64_t rank, std::int64_t world_size,
                       Seconds timeout = Seconds(30)) {
        owGroup* group = nullptr;
        check(owGroupCreateLocal(name.c_str(), rank, world_size, timeout.count(), &group));
        return Group(group);
    }

    // Joins the ranks that mpirun started.
    static Group mpi(Seconds timeout = Seconds(30)) {
        owGroup* group = nullptr;
        check(owGroupCreateMpi(timeout.count(), &group));
        return Group(group);
    }

    std::int64_t rank() const { return ask(owGroupGetRank); }
    std::int64_t world_size() const { return ask(owGroupGetWorldSize); }

    operator const owGroup*() const noexcept { return group_.get(); }

private:
    explicit Group(owGroup* group) : group_(group, owGroupDestroy) {}

    std::int64_t ask(aclnnStatus (*get)(const owGroup*, std::int64_t*)) const {
        std::int64_t value = 0;
        check(get(group_.get(), &value));
        return value;
    }

    static void check(aclnnStatus status) {
        if (status == ACLNN_SUCCESS) return;
        const char* text = aclGetRecentErrMsg();
        throw Error(status == ACLNN_ERR_RUNTIME_ERROR ? ErrorKind::Communication : ErrorKind::Value, text ? text : "");
    }

    std::unique_ptr<owGroup, aclnnStatus (*)(owGroup*)> group_;
};

}  // namespace opwright

#endif
