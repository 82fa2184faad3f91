// Finding a sequence's queries and keys, and which of them see each other.
//
// A *column* is one query head at one position. Those that read one key head are numbered position by
// position, so a tile of them loads each key once for the whole group.
#pragma once

#include <ow/ends.cuh>
#include <ow/launch.cuh>

#include <attention.h>

template <class T>
OW_DEVICE T* head_at(const Heads& tensor, i64 outer, i64 token, i64 head) {
    return reinterpret_cast<T*>(tensor.data) + outer * tensor.outer + token * tensor.token + head * tensor.head;
}

struct Keys {
    int start, end;
};

// Where a key is: in which sequence or page, and how far in. `outer` is negative if it is nowhere.
struct Place {
    int outer, token;
};

// One key head of one sequence. The one after the last has the queries that belong to none, which after a bad end
// are all the rest.
struct Unit {
    u32 sequence, kv_head;
    int first_query, queries, first_key, keys;
    // Whether its results depend on an index that is out of range.
    bool is_poisoned;

    // The whole team calls it.
    OW_DEVICE Unit(const AttentionParams& p, u32 sequence, u32 kv_head)
        : sequence(sequence), kv_head(kv_head), first_query(0), queries(p.queries), first_key(0), keys(p.keys), is_poisoned(false) {
        if (p.batch == DENSE) return;
        i64 needed = least(sequence + 1, p.sequences), valid = valid_sequences(p, needed);
        Run own = {0, 0}, seen = {0, 0};
        if (sequence == p.sequences) {
            own = queries_of(p, valid, valid), is_poisoned = valid < needed;
        } else if (valid == needed) {
            own = queries_of(p, sequence, valid);
            if (p.batch == PACKED) {
                is_poisoned = valid_ends(p.key_counts, needed, p.keys, p.bad_key_count) < needed;
                if (!is_poisoned) seen = run_at(p.key_counts, sequence, needed, p.keys);
            } else {
                seen.len = index_at(p.key_counts, 0, sequence), is_poisoned = u64(seen.len) > u64(p.keys);
                if (is_poisoned) report(p.bad_key_count, seen.len), seen.len = 0;
            }
        }
        first_query = own.start, queries = own.len, first_key = seen.start, keys = seen.len;
    }

    // How many of the first `count` sequences come before any bad end of their queries. The whole team calls it.
    static OW_DEVICE i64 valid_sequences(const AttentionParams& p, i64 count) {
        return p.q_ends.data ? valid_ends(p.q_ends, count, p.queries, p.bad_q_end) : count;
    }

    // Those of one of the `valid` sequences, or the rest.
    static OW_DEVICE Run queries_of(const AttentionParams& p, i64 sequence, i64 valid) {
        return p.q_ends.data ? run_at(p.q_ends, sequence, valid, p.queries) : Run{sequence, sequence < valid};
    }

    OW_DEVICE int columns(const AttentionParams& p) const { return queries * p.group; }

    OW_DEVICE bool is_narrow(const AttentionParams& p) const {
        return sequence < p.sequences && u32(columns(p)) <= p.narrow_columns;
    }

    OW_DEVICE u32 head(const AttentionParams& p, u32 column) const { return kv_head * p.group + column % p.group; }

    // A column's row of q, the output or the like.
    template <class T>
    OW_DEVICE T* of_column(const AttentionParams& p, const Heads& tensor, u32 column) const {
        return head_at<T>(tensor, sequence, first_query + column / p.group, head(p, column));
    }

    // The keys that causality and the window leave to a column.
    OW_DEVICE Keys visible(const AttentionParams& p, u32 column) const {
        i64 position = i64(column / p.group) + (p.from_end ? keys - queries : 0);
        auto edge = [&](i64 reach) { return int(greatest<i64>(0, least<i64>(position + reach, keys))); };
        return {edge(p.reach[0]), edge(p.reach[1])};
    }

    // Those that any of some consecutive columns sees.
    OW_DEVICE Keys visible(const AttentionParams& p, u32 first, u32 last) const {
        return {visible(p, first).start, visible(p, last).end};
    }

    // Those of a run that every one of `count` consecutive columns sees.
    OW_DEVICE Keys common(const AttentionParams& p, int first, int count, Keys run) const {
        Keys keys = visible(p, least(first + count, columns(p)) - 1, first);
        return {keys.start, least(keys.end, run.end)};
    }

    OW_DEVICE PendingIndex page_of(const AttentionParams& p, int key) const { return {p.table, sequence, u32(key) / p.page_size}; }

    // Where a key of a paged batch is, given its entry of the table.
    OW_DEVICE Place place(const AttentionParams& p, int key, i64 page) const {
        if (u64(page) >= p.pages) report(p.bad_page, page), page = -1;
        return {int(page), int(u32(key) % p.page_size)};
    }

    OW_DEVICE Place place(const AttentionParams& p, int key) const {
        if (p.batch != PAGED) return {int(sequence), first_key + key};
        return place(p, key, index_at(p.table, sequence, u32(key) / p.page_size));
    }

    // The factor of a row of a cache of codes, or 1.
    OW_DEVICE f32 factor(const Heads& scales, Place at) const {
        return scales.data && at.outer >= 0 ? *head_at<f32>(scales, at.outer, at.token, kv_head) : 1;
    }
};

// How a narrow unit's keys are cut.
struct Chunks {
    Keys keys;
    int size, count;

    OW_DEVICE Chunks(const AttentionParams& p, const Unit& unit) : keys(unit.visible(p, 0, unit.columns(p) - 1)) {
        u32 total = keys.end - keys.start;
        u32 usual = greatest(+SHORT_CHUNK, least(div_ceil(total, +USUAL_CHUNKS), +LONG_CHUNK));
        size = div_ceil(greatest(usual, div_ceil(total, +MOST_CHUNKS)), 64u) * 64;
        count = greatest(1u, div_ceil<u32>(total, size));
    }

    OW_DEVICE Keys operator[](int chunk) const {
        int start = keys.start + chunk * size;
        return {start, start + least(size, keys.end - start)};
    }
};

// One column's part of the mask.
template <class T>
struct Scorer {
    const AttentionParams& p;
    i64 mask_row;

    OW_DEVICE Scorer(const AttentionParams& p, const Unit& unit, u32 column)
        : p(p), mask_row(unit.sequence * p.mask.outer + column / p.group * p.mask.token + unit.head(p, column) * p.mask.head) {}

    // The score of a key that is within reach, from its product with the query. Minus infinity hides it.
    OW_DEVICE f32 operator()(f32 product, int key) const {
        f32 score = product * p.scale;
        if (p.softcap != 0) score = p.softcap * tanhf(score / p.softcap);
        if (!p.mask.data) return score;
        i64 at = mask_row + key * p.mask_step;
        f32 added = p.mask_dtype == BOOL  ? (reinterpret_cast<const u8*>(p.mask.data)[at] ? 0 : -INFINITE)
                    : p.mask_dtype == F32 ? reinterpret_cast<const f32*>(p.mask.data)[at]
                                          : widen(reinterpret_cast<const T*>(p.mask.data)[at]);
        return added == -INFINITE ? added : score + added;
    }
};
