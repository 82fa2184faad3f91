// An AI core's tiles, and the keys that each can see. Dense, packed and paged batches differ only here.
#pragma once

#include <tensors.h>

namespace ow {

struct KeyRange {
    i64 begin, end;
};

struct Sequence {
    // The queries past the last sequence count as one more, with no keys.
    u64 index;
    // Where it starts among all the tokens. Keys in pages start at zero.
    i64 first_query, first_key;
    i64 queries, keys;
    // Whether a bad index has left its keys or its queries unknown.
    bool is_lost;
};

// The keys or the values of one KV head of a sequence, from the key `first` on, as a matrix for `Cube`.
struct KeyRows {
    const Rows& tensor;
    const Sequences& sequences;
    u64 sequence, base, first;

    OW_CORE u64 row(u64 index) const {
        u64 key = first + index, size = sequences.page_size;
        return base + (size ? integer_at(sequences.block_table, sequence, key / size) * size + key % size : key);
    }

    OW_CORE u32 run(u64 index, u32 most) const {
        u64 size = sequences.page_size;
        return size ? least<u64>(most, size - (first + index) % size) : most;
    }
};

// One step of a task.
struct KeyBlock {
    i64 start;
    u32 keys;
    // Its stage of the workspace, and the first row that the AI core has there.
    u32 stage;
    u64 stage_row;
};

// The tiles of one AI core, each in turn. All its cores read the same indices, and so agree on every task.
class Task {
public:
    // Only vector cores report a bad index, as a cube core's number is also one of theirs.
    OW_CORE Task(const Tiles& tiles, const AttentionParams& p, u32 ai_core, bool reports)
        : tiles(tiles), p(p), walk(tiles, ai_core), ai_core(ai_core), reports(reports) {
        enter();
    }

    // Tiles are dealt in turn through all the sequences, however uneven those are.
    OW_CORE bool next() {
        while (!walk.next(tile)) {
            if (sequence.index == p.sequences.count) return false;
            sequence.index++;
            enter();
        }
        KeyRange range = {visible(0).begin, visible(tile.rows - 1).end};
        keys = {range.begin < range.end ? range.begin / KEY_BLOCK * KEY_BLOCK : range.end, range.end};
        is_poisoned = sequence.is_lost || !has_good_pages();
        return true;
    }

    OW_CORE u32 rows() const { return tile.rows; }
    OW_CORE u64 blocks() const { return is_poisoned ? 0 : div_ceil(keys.end - keys.begin, KEY_BLOCK); }
    OW_CORE bool is_padding() const { return sequence.index == p.sequences.count; }

    OW_CORE KeyBlock block(u64 index) const {
        i64 start = keys.begin + index * KEY_BLOCK;
        u32 stage = index % STAGES;
        u32 count = least<i64>(KEY_BLOCK, keys.end - start);
        return {start, count, stage, (ai_core * STAGES + stage) * tiles.tile_rows};
    }

    // These take a row of the tile. Both ends of what it sees only grow with it.
    OW_CORE u64 row_of_q(u32 row) const { return tile.column * tiles.rows + tile.row + row; }
    OW_CORE u64 head(u32 row) const { return tile.column * p.group + (tile.row + row) % p.group; }

    OW_CORE KeyRange visible(u32 row) const {
        i64 position = i64((tile.row + row) / p.group) - sequence.first_query;
        if (p.from_end) position += sequence.keys - sequence.queries;
        return {clamp(position + p.reach[0], sequence.keys), clamp(position + p.reach[1], sequence.keys)};
    }

    // The same, counted from the start of a block and cut to it.
    OW_CORE KeyRange visible(u32 row, const KeyBlock& block) const {
        KeyRange range = visible(row);
        return {clamp(range.begin - block.start, block.keys), clamp(range.end - block.start, block.keys)};
    }

    OW_CORE KeyRows rows_of(const Rows& tensor, const KeyBlock& block) const {
        return {tensor, p.sequences, sequence.index, tile.column * p.key_rows + sequence.first_key, u64(block.start)};
    }

    // Whether a bad index keeps the task from being computed.
    bool is_poisoned = false;

private:
    static OW_CORE i64 clamp(i64 value, i64 most) { return least(greatest<i64>(value, 0), most); }

    OW_CORE bool is_within(i64 value, i64 lowest, i64 highest, const Report& bad) const {
        bool is_good = value >= lowest && value <= highest;
        if (!is_good && reports) report(bad, value);
        return is_good;
    }

    // Moves on to the sequence of the new index. A bad end leaves every later start unknown, and all the rest lost.
    OW_CORE void enter() {
        i64 tokens = tiles.rows / p.group;
        sequence.first_query += sequence.queries;
        if (!p.sequences.lengths.data) sequence.first_key += sequence.keys;
        sequence.queries = tokens - sequence.first_query;
        sequence.keys = 0;
        if (!is_padding() && !has_lost_ends) measure(tokens);
        else sequence.is_lost = has_lost_ends;
        walk.stop_at((sequence.first_query + sequence.queries) * p.group);
    }

    OW_CORE void measure(i64 tokens) {
        const Sequences& all = p.sequences;
        i64 q_end = entry(all.q_ends, sequence.first_query + all.queries);
        i64 kv_end = entry(all.kv_ends, sequence.first_key + all.keys);
        has_lost_ends = !is_within(q_end, sequence.first_query, tokens, all.bad_q_end) ||
                        (all.kv_ends.data && !is_within(kv_end, sequence.first_key, all.keys, all.bad_kv_end));
        sequence.is_lost = has_lost_ends;
        if (has_lost_ends) return;
        sequence.queries = q_end - sequence.first_query;
        i64 length = entry(all.lengths, kv_end - sequence.first_key);
        sequence.is_lost = !is_within(length, 0, all.keys, all.bad_length);
        if (!sequence.is_lost) sequence.keys = length;
    }

    // The sequence's entry in a tensor that may be absent.
    OW_CORE i64 entry(const Rows& tensor, i64 otherwise) const {
        return tensor.data ? integer_at(tensor, 0, sequence.index) : otherwise;
    }

    OW_CORE bool has_good_pages() const {
        const Sequences& all = p.sequences;
        if (!all.page_size || keys.begin == keys.end) return true;
        for (u64 index = keys.begin / all.page_size; index * all.page_size < u64(keys.end); index++) {
            i64 page = integer_at(all.block_table, sequence.index, index);
            if (!is_within(page, 0, i64(all.pages) - 1, all.bad_page)) return false;
        }
        return true;
    }

    const Tiles& tiles;
    const AttentionParams& p;
    Walk walk;
    const u32 ai_core;
    const bool reports;
    bool has_lost_ends = false;
    Sequence sequence = {};
    Tile tile = {};
    // What any of the tile's rows can see, from the start of a block.
    KeyRange keys = {};
};

}  // namespace ow
