// NCCL's transfers between ranks that are threads. A size that differs at the two ends is an error.
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

namespace {

struct Id {
    long number;
    char unused[120];
};

struct Rank {
    long channel;
    int rank;
};

struct Receipt {
    void* to;
    size_t bytes;
    std::tuple<long, int, int> route;
};

std::mutex lock;
std::condition_variable arrival;
std::map<std::tuple<long, int, int>, std::deque<std::string>> under_way;
long channels;
thread_local std::vector<Receipt> awaited;

}  // namespace

extern "C" {

int ncclGetUniqueId(Id* id) {
    std::lock_guard guard(lock);
    return id->number = channels++, 0;
}

int ncclCommInitRank(Rank** own, int, Id id, int rank) { return *own = new Rank{id.number, rank}, 0; }
int ncclCommDestroy(Rank* own) { return delete own, 0; }
const char* ncclGetErrorString(int) { return "a receive does not match any send"; }
int ncclGroupStart() { return awaited.clear(), 0; }

int ncclSend(const char* from, size_t bytes, int, int peer, Rank* own, void*) {
    std::lock_guard guard(lock);
    under_way[{own->channel, own->rank, peer}].emplace_back(from, bytes);
    return arrival.notify_all(), 0;
}

int ncclRecv(void* to, size_t bytes, int, int peer, Rank* own, void*) {
    return awaited.push_back({to, bytes, {own->channel, peer, own->rank}}), 0;
}

int ncclGroupEnd() {
    std::unique_lock guard(lock);
    for (const Receipt& receipt : awaited) {
        auto& queue = under_way[receipt.route];
        bool came = arrival.wait_for(guard, std::chrono::minutes(2), [&] { return !queue.empty(); });
        if (!came || queue.front().size() != receipt.bytes) return 1;
        memcpy(receipt.to, queue.front().data(), receipt.bytes);
        queue.pop_front();
    }
    return 0;
}
}
