// A vector core's share of attention: the online softmax of its rows of a tile, and their outputs so far.
#pragma once

#include <vector.h>

#include "rowwise.h"
#include "tasks.h"

namespace ow {

// 1 + a x + b x^2 + c x^3.
OW_CORE void cubic(const Floats& to, const Floats& x, f32 a, f32 b, f32 c) {
    to.set_product(x, c);
    to += b;
    to *= x;
    to += a;
    to *= x;
    to += 1.0f;
}

// tanh(2y) = 2t / (1 + t^2), where t is the [7/6] Pade approximant of tanh(y). Unlike a form with e^x, it keeps its
// relative accuracy near zero, which is where a large cap puts most scores. tanh(9) is 1 within a rounding.
OW_CORE void tanh_of_twice(const Floats& y, const Floats& square, const Floats& terms) {
    constexpr f32 UNIT = 135135.0f;
    y.set_least(y, 4.5f);
    y.set_greatest(y, -4.5f);
    square.set_product(y, y);
    cubic(terms, square, 17325 / UNIT, 378 / UNIT, 1 / UNIT);
    y *= terms;
    cubic(terms, square, 62370 / UNIT, 3150 / UNIT, 28 / UNIT);
    y /= terms;
    terms.set_product(y, y);
    terms += 1.0f;
    y /= terms;
    y *= 2.0f;
}

template <class T>
class Softmax {
public:
    OW_CORE Softmax(ac::TPipe& pipe, const Tiles& tiles, const AttentionParams& p, const Task& task)
        : core(pipe, with_rows(tiles, p.vector_rows)), p(p), task(task), pieces(div_ceil(p.value_size, KEY_BLOCK)),
          padded_rows(round_up(p.vector_rows, Rowwise::LANES)), statistics(core.lanes(SOFTMAX_TILES + pieces, 1).at),
          rowwise(statistics[ROW_STATISTICS * padded_rows], padded_rows) {}

    // A sink is a first score that has no value. The maximum is kept finite, so that a row with no key yet has no NaN.
    OW_CORE void begin() {
        u32 share = div_ceil(task.rows(), VECTORS_PER_CORE);
        first = ac::GetBlockIdx() % VECTORS_PER_CORE * share;
        rows = least(share, task.rows() - first);
        if (!rows) return;
        Floats sum = per_row(SUM);
        if (p.sinks.data && !task.is_padding()) {
            begin_scalar();
            for (u32 row = 0; row < rows; row++) sum.at.SetValue(row, float_at(p.sinks, 0, task.head(first + row)));
            end_scalar();
        } else {
            sum.fill(HIDDEN);
        }
        per_row(MAXIMUM).set_greatest(sum, LOWEST);
        sum -= per_row(MAXIMUM);
        sum.exp();
        for (u32 piece = 0; piece < pieces; piece++) out(piece).fill(0.0f);
    }

    // Turns a block's scores into probabilities, relative to the greatest score so far.
    OW_CORE void weigh(const KeyBlock& block) {
        if (!rows) return;
        Floats scores = tile(0), maximum = per_row(MAXIMUM), sum = per_row(SUM), fresh = per_row(FRESH);
        Floats rescale = per_row(RESCALE + block.stage);
        Tile staged = {block.stage_row + first, 0, rows, round_up(block.keys, FRACTAL)};
        core.read(scores, p.scores, staged);
        scores *= p.scale;
        if (p.softcap != 0) {
            scores *= 0.5f / p.softcap;
            tanh_of_twice(scores, tile(1), tile(2));
            scores *= p.softcap;
        }
        if (p.mask.data) apply_mask(scores, block);
        if (block.keys < KEY_BLOCK || crosses_an_edge(block)) hide_the_unseen(scores, block);

        rowwise.maxima(fresh, scores);
        fresh.set_greatest(fresh, maximum);
        rescale.set_difference(maximum, fresh);
        rescale.exp();
        maximum.set(fresh.at);
        rowwise.broadcast(maximum);
        rowwise.subtract(scores);
        scores.exp();
        core.write(p.probabilities, staged, scores);
        rowwise.sums(fresh, scores);
        sum *= rescale;
        sum += fresh;
    }

    // Adds the product of a block's probabilities and values to the output.
    OW_CORE void accumulate(const KeyBlock& block) {
        for (u32 piece = 0; rows && piece < pieces; piece++) {
            Floats partial = tile(0);
            u64 columns = round_up(width(piece), FRACTAL);
            core.read(partial, p.partial_out, {block.stage_row + first, piece * KEY_BLOCK, rows, columns});
            if (p.mask.data || crosses_an_edge(block)) drop_hidden_values(partial, block, piece);
            rowwise.broadcast(per_row(RESCALE + block.stage));
            rowwise.multiply(out(piece));
            out(piece) += partial;
        }
    }

    OW_CORE void finish() {
        if (!rows) return;
        Floats sum = per_row(SUM), divisor = per_row(FRESH);
        if (task.is_poisoned) sum.fill(POISON);
        // A sum is at least 1, and keeps its bits, or else it is 0 and the output is too.
        divisor.set_sum(sum, LEAST_NORMAL);
        rowwise.broadcast(divisor);
        for (u32 piece = 0; piece < pieces; piece++) {
            rowwise.divide(out(piece));
            core.write(p.out, {task.row_of_q(first), piece * KEY_BLOCK, rows, width(piece)}, out(piece));
        }
        if (!p.lse.data) return;
        sum.log();
        sum += per_row(MAXIMUM);
        rowwise.broadcast(sum);
        tile(0).fill(0.0f);
        rowwise.add(tile(0));
        core.template write<f32>(p.lse, {task.row_of_q(first), 0, rows, 1}, tile(0));
    }

private:
    static constexpr f32 HIDDEN = -__builtin_inff(), LOWEST = -3.40282347e38f, LEAST_NORMAL = 1.17549435e-38f;
    enum Statistic : u32 { MAXIMUM, SUM, FRESH, RESCALE };
    static_assert(RESCALE + STAGES == ROW_STATISTICS);

    static OW_CORE Tiles with_rows(Tiles tiles, u32 rows) { return tiles.tile_rows = rows, tiles; }

    OW_CORE Floats tile(u32 number) { return core.lanes(number, rows); }
    OW_CORE Floats per_row(u32 statistic) const { return {statistics[statistic * padded_rows], i32(rows)}; }
    // The output is kept in pieces of a tile's width.
    OW_CORE Floats out(u32 piece) { return tile(SOFTMAX_TILES + piece); }
    OW_CORE u32 width(u32 piece) const { return least(KEY_BLOCK, p.value_size - piece * KEY_BLOCK); }

    // Whether causality or the window hides some of a block from some row.
    OW_CORE bool crosses_an_edge(const KeyBlock& block) const {
        return task.visible(first + rows - 1, block).begin > 0 || task.visible(first, block).end < block.keys;
    }

    // The rows of one token see the same keys.
    OW_CORE void hide_the_unseen(const Floats& scores, const KeyBlock& block) const {
        for (u32 row = 0, alike; row < rows; row += alike) {
            alike = least<u64>(rows - row, p.group - task.head(first + row) % p.group);
            KeyRange seen = task.visible(first + row, block);
            Rowwise::fill_outside(scores.part(row * KEY_BLOCK, alike * KEY_BLOCK), seen.begin, seen.end, HIDDEN);
        }
    }

    // What the mask adds to one score.
    OW_CORE f32 mask_at(u32 row, u64 key) const {
        u64 mask_row = task.row_of_q(first + row);
        if (p.mask.dtype != BOOL) return float_at(p.mask, mask_row, key);
        return global<u8>(address_of(p.mask, mask_row, key)).GetValue(0) ? 0.0f : HIDDEN;
    }

    // A hidden score is replaced and not only added to, as it may be NaN.
    OW_CORE void apply_mask(const Floats& scores, const KeyBlock& block) {
        Floats mask = tile(1), spare = tile(2);
        Tile part = {task.row_of_q(first), u64(block.start), rows, block.keys};
        if (!p.mask.step) {
            for (u32 row = 0; row < rows; row++) mask.part(row * KEY_BLOCK, KEY_BLOCK).fill(loaded(mask_at(row, 0)));
        } else if (p.mask.dtype != BOOL) {
            core.read(mask, p.mask, part);
        } else {
            // Bytes are cast only to f16.
            Lanes<half> flags = core.template lanes<half>(2, rows);
            core.begin_read();
            core.fetch(0, p.mask, part);
            core.template end_read_of<u8>(flags);
            mask.set(flags.at);
            return scores.fill_where(mask, 0.0f, HIDDEN, spare);
        }
        scores += mask;
        scores.fill_where(mask, HIDDEN, HIDDEN, spare);
    }

    // The cube core has multiplied hidden values by zero, which does not rid a sum of one that is not finite.
    // A row that comes out so is summed again here, over only the keys that it sees.
    OW_CORE void drop_hidden_values(const Floats& partial, const KeyBlock& block, u32 piece) {
        Floats totals = per_row(FRESH), term = core.lanes(1, 1);
        Rowwise::fill_outside(partial, 0, width(piece), 0.0f);
        rowwise.sums(totals, partial);
        begin_scalar();
        for (u32 row = 0; row < rows; row++) {
            f32 total = totals.at.GetValue(row);
            if (total >= LOWEST && total <= -LOWEST) continue;
            // The cache may hold the probabilities of an earlier block.
            flush_scalar_cache();
            Floats sum = partial.part(row * KEY_BLOCK, KEY_BLOCK);
            sum.fill(0.0f);
            KeyRange seen = task.visible(first + row, block);
            for (i64 key = seen.begin; key < seen.end; key++) {
                if (p.mask.data && mask_at(row, block.start + key) == HIDDEN) continue;
                core.read(term, p.v, {task.rows_of(p.v, block).row(key), piece * KEY_BLOCK, 1, width(piece)});
                term *= loaded(float_at(p.probabilities, block.stage_row + first + row, key));
                sum += term;
            }
        }
    }

    VectorCore<T> core;
    const AttentionParams& p;
    const Task& task;
    const u32 pieces, padded_rows;
    const ac::LocalTensor<f32> statistics;
    const Rowwise rowwise;
    // This core's rows of the task's tile. There may be none.
    u32 first = 0, rows = 0;
};

}  // namespace ow
