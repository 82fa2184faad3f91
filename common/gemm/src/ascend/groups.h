// Tiles that do not cross from one group's rows into the next.
#pragma once

#include <tensors.h>

namespace ow {

// Every core reads the ends, and tiles are dealt in turn through all the groups, however uneven those are.
// The rows after the last group come last, as a group of the number `groups.count`.
class GroupWalk {
public:
    OW_CORE GroupWalk(const Tiles& tiles, const Groups& groups) : walk(tiles), groups(groups), rows(tiles.rows) {
        enter();
    }

    OW_CORE bool next(Tile& tile) {
        while (!walk.next(tile)) {
            if (group == groups.count) return false;
            group++;
            enter();
        }
        return true;
    }

    u64 group = 0;
    // Whether an end was bad. No row from that group on has a known weight, so they all count as after the last.
    bool is_lost = false;

private:
    OW_CORE void enter() {
        i64 next = group < groups.count && groups.ends.data ? integer_at(groups.ends, 0, group) : rows;
        if (next < end || next > rows) {
            report(groups.bad_end, next);
            is_lost = true;
            group = groups.count;
        }
        end = is_lost ? rows : next;
        walk.stop_at(end);
    }

    Walk walk;
    const Groups& groups;
    const i64 rows;
    i64 end = 0;
};

}  // namespace ow
