// NCCL's transfers between ranks that are threads. A receive never matches a send of another size.
//
// As on a GPU, the host only queues a transfer. It is the stream's next launch that waits, for ever if a peer is silent.
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "emulator.h"

namespace {

constexpr int INVALID = 4, REMOTE_ERROR = 6, IN_PROGRESS = 7;

struct Id {
    long number;
    char unused[120];
};

struct Config {
    size_t size;
    unsigned magic, version;
    int blocking;
};

struct Channel {
    int joined, error;
};

struct Rank {
    long channel;
    int rank, world_size;
    // A call that queues transfers is in progress until the state has been asked for once.
    bool is_queueing, is_aborted;
};

struct Receipt {
    void* to;
    size_t bytes;
    Rank* own;
    int peer;
};

// What a test makes of the calling thread's rank.
enum Fate { LIVES, NEVER_JOINS, FALLS_SILENT, BREAKS_ITS_LINK, ABORTS_ITS_SEND };

struct Counts {
    int ids, live_ranks, graphs;
};

std::mutex lock;
std::condition_variable change;
std::map<long, Channel> channels;
std::map<std::tuple<long, int, int>, std::deque<std::string>> under_way;
std::deque<Rank> ranks;
Counts counts;
thread_local std::vector<Receipt> awaited;
thread_local Rank* queueing;
thread_local Fate fate;

void receive() {
    std::unique_lock guard(lock);
    for (const Receipt& receipt : awaited) {
        Rank& own = *receipt.own;
        auto& queue = under_way[{own.channel, receipt.peer, own.rank}];
        change.wait(guard, [&] { return own.is_aborted || (!queue.empty() && queue.front().size() == receipt.bytes); });
        if (own.is_aborted) memset(receipt.to, 0, receipt.bytes);
        else memcpy(receipt.to, queue.front().data(), receipt.bytes), queue.pop_front();
    }
    awaited.clear();
}

int release(Rank* own, bool aborts) {
    std::unique_lock guard(lock);
    own->is_aborted = aborts;
    change.notify_all();
    change.wait(guard, [] { return counts.graphs == 0; });
    return counts.live_ranks--, 0;
}

}  // namespace

extern "C" {

void ow_emulated_rank_fate(Fate own) { fate = own; }

// Adds to the graphs that hold every communicator, and returns all the counts.
Counts ow_emulated_nccl_counts(int more_graphs) {
    std::lock_guard guard(lock);
    counts.graphs += more_graphs;
    return change.notify_all(), counts;
}

int ncclGetUniqueId(Id* id) {
    std::lock_guard guard(lock);
    return id->number = counts.ids++, 0;
}

int ncclCommInitRankConfig(Rank** own, int world_size, Id id, int rank, Config* config) {
    if (config->size < sizeof *config || config->magic != 0xcafebeef || config->blocking) return INVALID;
    if (fate == NEVER_JOINS) return REMOTE_ERROR;
    std::lock_guard guard(lock);
    *own = &ranks.emplace_back(Rank{id.number, rank, world_size});
    channels[id.number].joined++, counts.live_ranks++;
    return IN_PROGRESS;
}

int ncclCommGetAsyncError(Rank* own, int* state) {
    std::lock_guard guard(lock);
    const Channel& channel = channels[own->channel];
    *state = channel.error ? channel.error : channel.joined < own->world_size || own->is_queueing ? IN_PROGRESS : 0;
    return own->is_queueing = false, 0;
}

int ncclCommDestroy(Rank* own) { return release(own, false); }
int ncclCommAbort(Rank* own) { return release(own, true); }
const char* ncclGetErrorString(int status) { return status == REMOTE_ERROR ? "a peer has gone" : "invalid argument"; }
int ncclGroupStart() { return awaited.clear(), queueing = nullptr, 0; }

int ncclSend(const char* from, size_t bytes, int, int peer, Rank* own, void*) {
    std::lock_guard guard(lock);
    if (own->is_queueing || channels[own->channel].joined < own->world_size) return INVALID;
    if (fate == BREAKS_ITS_LINK) channels[own->channel].error = REMOTE_ERROR;
    if (fate == LIVES) under_way[{own->channel, own->rank, peer}].emplace_back(from, bytes);
    if (fate == ABORTS_ITS_SEND) under_way[{own->channel, own->rank, peer}].emplace_back(bytes, 0), fate = FALLS_SILENT;
    return queueing = own, change.notify_all(), 0;
}

int ncclRecv(void* to, size_t bytes, int, int peer, Rank* own, void*) { return awaited.push_back({to, bytes, own, peer}), queueing = own, 0; }

int ncclGroupEnd() {
    if (!queueing) return 0;
    std::lock_guard guard(lock);
    queueing->is_queueing = true;
    emulator::thread_state().unfinished = receive;
    return IN_PROGRESS;
}
}
