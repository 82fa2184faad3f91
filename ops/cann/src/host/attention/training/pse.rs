//! The bias of the scores. ALiBi depends only on `j - i`, so one row for each head holds all its diagonals, and the
//! kernels read that row as a Toeplitz matrix.

use opwright_core::DType::F32;
use opwright_core::{Result, ensure, expect};

use super::problem::Sequences;
use super::{Training, TrainingLayout};
use crate::host::attention::for_each_head;
use crate::host::{selector, unsupported};
use crate::lowering::{Operand, Row, Steps};

/// The most rows that compressed ALiBi keeps.
const KEPT_ROWS: usize = 1024;

/// What is added to the scaled scores, as `[sequences, N, Sq or 1, Skv]`, and its factor.
pub(super) fn added<'a>(
    args: &Training<Operand<'a>>,
    sequences: &Sequences,
    is_causal: bool,
    steps: &mut Steps<'a>,
) -> Result<Option<(Operand<'a>, f32)>> {
    let pse_type = selector("pse_type", args.pse_type, 3)?;
    let Some(pse) = args.pse else { return Ok(None) };
    if args.mode > 6 {
        return Err(unsupported("pse", "null or empty in sparse modes 7 and 8", pse));
    }
    let [queries, keys] = sequences.longest();
    if sequences.count == 0 || queries == 0 || keys == 0 {
        return Ok(None);
    }
    let bias = if pse_type >= 2 {
        from_slopes(args, pse, sequences, steps)?
    } else {
        expect::dtype("pse", &pse, args.q.dtype())?;
        let [.., rows, columns] = expect::axes("pse", &pse, ["B", "N", "Sq", "Skv"])?;
        if is_alibi(args, sequences) {
            from_last_row(pse, args.heads, sequences, is_causal, steps)?
        } else {
            let fits = [1, queries].contains(&rows) && columns == keys;
            ensure!(fits, Shape, "pse", format!("[{queries} or 1, {keys}] as its last axes"), pse);
            pse
        }
    };
    let bias = for_each_head("pse", bias, [sequences.batch, args.heads])?.slice(0, 0..sequences.count)?;
    Ok(Some((bias, if pse_type == 1 { args.scale as f32 } else { 1.0 })))
}

/// Whether there is a pse, and it is ALiBi's slopes or its last rows.
pub(super) fn is_alibi(args: &Training<Operand>, sequences: &Sequences) -> bool {
    let [queries, keys] = sequences.longest();
    let has_last_rows = |pse: Operand| queries > KEPT_ROWS && pse.shape().ends_with(&[KEPT_ROWS, keys]);
    args.pse.is_some_and(|pse| args.pse_type >= 2 || args.layout == TrainingLayout::Tnd || has_last_rows(pse))
}

fn from_slopes<'a>(
    args: &Training<Operand<'a>>,
    slopes: Operand<'a>,
    sequences: &Sequences,
    steps: &mut Steps<'a>,
) -> Result<Operand<'a>> {
    let heads = args.heads;
    let batch = sequences.batch;
    expect::dtype("pse", &slopes, F32)?;
    let fits = slopes.shape() == [heads] || slopes.shape() == [batch, heads];
    ensure!(fits, Shape, "pse", format!("slopes of [{heads}] or [{batch}, {heads}]"), slopes);
    let [queries, _] = sequences.longest();
    // The first diagonal is that of the last query and the first key.
    let first = start("kv_start", args.kv_start)? - start("q_start", args.q_start)? - (queries as i128 - 1);
    let takes_root = args.pse_type == 3;
    toeplitz([slopes.rows(), heads], sequences, steps, &|row, diagonals| {
        let slope = slopes.float(row);
        for index in 0..diagonals.len() {
            let distance = (first + index as i128).unsigned_abs() as f32;
            diagonals.set(index, -slope * if takes_root { distance.sqrt() } else { distance });
        }
    })
}

fn start(name: &str, start: Option<&[i64]>) -> Result<i128> {
    let start = start.unwrap_or(&[0]);
    ensure!(start.len() == 1, Value, name, "one number", format!("{start:?}"));
    Ok(start[0].into())
}

/// The last row of a square has the main diagonal and all below it, which are all that a causal query sees.
fn from_last_row<'a>(
    pse: Operand<'a>,
    heads: usize,
    sequences: &Sequences,
    is_causal: bool,
    steps: &mut Steps<'a>,
) -> Result<Operand<'a>> {
    let [entries, own_heads, rows, columns] = expect::axes("pse", &pse, ["B", "N", "rows", "S"])?;
    let [longest, _] = sequences.longest();
    if own_heads != heads || rows != columns.min(KEPT_ROWS) || columns < longest {
        let expected =
            format!("the last {KEPT_ROWS} rows of ALiBi for {heads} heads and {longest} tokens or more");
        return Err(unsupported("pse", expected, pse));
    }
    let are_square =
        (0..sequences.count).map(|index| sequences.lengths(index)).all(|[queries, keys]| queries == keys);
    if !(is_causal && are_square) {
        return Err(unsupported("pse", "a causal rule and an Sq of Skv, with the last rows of ALiBi", pse));
    }
    let last_rows = pse.slice(2, rows - 1..rows)?.slice(3, columns - longest..columns)?;
    toeplitz([entries, heads], sequences, steps, &|row, diagonals| {
        diagonals.slice(0..longest).convert(last_rows.row(row));
        diagonals.slice(longest..diagonals.len()).clear();
    })
}

/// `[entries, heads, Sq, Skv]`, for which `write` gives each head's diagonals from the bottom left to the top right.
fn toeplitz<'a>(
    [entries, heads]: [usize; 2],
    sequences: &Sequences,
    steps: &mut Steps<'a>,
    write: &(dyn Fn(usize, Row) + Sync),
) -> Result<Operand<'a>> {
    let [queries, keys] = sequences.longest();
    let diagonals = steps.scratch(F32, &[entries, heads, queries + keys - 1])?;
    steps.rows("write ALiBi's diagonals", [diagonals], &|row, [to]| write(row, to))?;
    diagonals.toeplitz(queries).map_err(|error| error.of_argument("pse"))
}
