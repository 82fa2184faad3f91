use std::sync::Arc;

use opwright_core::{FLOAT, Result, ensure, expect};

use super::gradients::Backward;
use super::map::{Cells, MAP, add_to_tokens, share};
use super::sort::Sort;
use super::unpermute::add_rows;
use super::{check_indices, elements};
use crate::host::{INT32, like, needed, present, typed};
use crate::lowering::{Operand, Steps};
use crate::reference;

entry_points! {
    /// Adds up each token's rows, weighted, after `aclnnMoeTokenPermuteWithRoutingMap`.
    ///
    /// The sum is kept in f32 and rounded once. Rows that pad an expert count like any other.
    struct MapUnpermute, MapUnpermuteValues;
    formula: "unpermutedTokens[t] = sum(probs[t, expert(r)] * permutedTokens[r] where token(r) = t)",
    versions {
        MOE_TOKEN_UNPERMUTE_WITH_ROUTING_MAP = "aclnnMoeTokenUnpermuteWithRoutingMap"
            in "aclnn_moe_token_unpermute_with_routing_map.h";
    }
    parameters {
        /// `[A, H]`.
        rows "permutedTokens": tensor(FLOAT),
        /// `[A]`: the row of each token's marks in turn, or with `dropAndPad` the token of each row.
        index "sortedIndices": tensor(INT32),
        /// `[R, E]`, with `A / R` marks for every token. It is read only with `probsOptional` and without `dropAndPad`.
        map "routingMapOptional": tensor(MAP) = null,
        /// `[R, E]`, of any floating type. Without them every weight is 1.
        probs "probsOptional": tensor(FLOAT) = null,
        /// Whether each expert has `A / E` rows.
        pads "dropAndPad": value(bool) = (false),
        /// R and H.
        restore_shape "restoreShapeOptional": value(Arc<[i64]>) = null,
        /// `[R, H]`, of the rows' dtype.
        out "unpermutedTokensOut": output(FLOAT),
        /// `[A]`: the rows of each token in turn. With `dropAndPad` that is a stable argsort of `sortedIndices`.
        listed_rows "outIndexOut": output(INT32),
        /// `[A]`: the token of each of those.
        listed_tokens "permuteTokenIdOut": output(INT32),
        /// `[A]`: the weight for each element of `sortedIndices`, of the dtype of `probsOptional`. Without those it is left alone.
        entry_probs "permuteProbsOutOptional": output(FLOAT) = null,
    }
    lower: unpermute,
    reference: reference::routing_map::unpermute,
    samples: reference::routing_map::unpermute_samples,
}

entry_points! {
    /// The gradients of `aclnnMoeTokenUnpermuteWithRoutingMap`.
    struct MapUnpermuteGrad, MapUnpermuteGradValues;
    formula: "permutedTokensGrad[r] = probs[token(r), expert(r)] * grad[token(r)]\n\
              probsGrad[token(r), expert(r)] = dot(grad[token(r)], permutedTokens[r]), and 0 elsewhere",
    versions {
        MOE_TOKEN_UNPERMUTE_WITH_ROUTING_MAP_GRAD = "aclnnMoeTokenUnpermuteWithRoutingMapGrad"
            in "aclnn_moe_token_unpermute_with_routing_map_grad.h";
    }
    parameters {
        /// `[R, H]`.
        grad "unpermutedTokensGrad": tensor(FLOAT),
        /// `[A]`, from the forward pass. Without `dropAndPad`, it is the same as `sortedIndices` there.
        listed_rows "outIndex": tensor(INT32),
        /// `[A]`, from the forward pass. It is read only with `dropAndPad`.
        listed_tokens "permuteTokenId": tensor(INT32),
        /// As in the forward pass.
        map "routingMapOptional": tensor(MAP) = null,
        /// Like their gradient. `probsOptional` needs them.
        rows "permutedTokensOptional": tensor(FLOAT) = null,
        /// As in the forward pass.
        probs "probsOptional": tensor(FLOAT) = null,
        /// As in the forward pass.
        pads "dropAndPad": value(bool) = (false),
        /// R and H.
        restore_shape "restoreShapeOptional": value(Arc<[i64]>) = null,
        /// `[A, H]`, of the gradient's dtype.
        grad_rows "permutedTokensGradOut": output(FLOAT),
        /// `[R, E]`, of any floating type. Without `probsOptional` it is left alone.
        grad_probs "probsGradOutOptional": output(FLOAT) = null,
    }
    lower: unpermute_grad,
    reference: reference::routing_map::unpermute_grad,
    samples: reference::routing_map::unpermute_grad_samples,
}

/// Checks a tensor that has a row for each token, and returns R and H.
fn restored(argument: &str, tensor: &Operand, restore_shape: Option<&[i64]>) -> Result<[usize; 2]> {
    let shape = expect::axes(argument, tensor, ["R", "H"])?;
    if let Some(given) = restore_shape {
        let agrees = given == shape.map(|extent| extent as i64);
        ensure!(agrees, Value, "restore_shape", format!("{shape:?}, which is R and H"), format!("{given:?}"));
    }
    Ok(shape)
}

/// Checks the probabilities, and returns E.
fn experts_of(probs: &Operand, tokens: usize) -> Result<usize> {
    let [_, experts] = expect::axes("probs", probs, ["R", "E"])?;
    expect::shape("probs", probs, &[tokens, experts]).map(|()| experts)
}

/// The cells of `probs` that are marked, `k` for each token.
fn marked<'a>(
    map: Option<Operand<'a>>,
    probs: &Operand,
    k: usize,
    steps: &mut Steps<'a>,
) -> Result<Cells<'a>> {
    let map = present("map", map, "with probsOptional and without dropAndPad")?;
    expect::shape("map", &map, probs.shape())?;
    Cells::marked(map, k, steps)
}

fn unpermute<'a>(args: &MapUnpermute<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &MapUnpermute { rows, index, map, probs, pads, out, listed_rows, listed_tokens, .. } = args;
    let [row_count, hidden] = expect::axes("rows", &rows, ["A", "H"])?;
    let [tokens, _] = restored("out", &out, args.restore_shape.as_deref())?;
    typed("out", &out, &[rows.dtype()], &[tokens, hidden])?;
    for (name, list) in [("index", index), ("listed_rows", listed_rows), ("listed_tokens", listed_tokens)] {
        expect::shape(name, &list, &[row_count])?;
    }
    ensure!(
        i32::try_from(tokens.max(row_count)).is_ok(),
        Shape,
        "out",
        "fewer than 2^31 tokens and rows",
        out
    );
    let experts = probs.map(|probs| experts_of(&probs, tokens)).transpose()?;

    check_indices("index", index, if pads { tokens } else { row_count }, steps)?;
    let weights;
    if pads {
        let capacity = experts.map(|experts| share("index", &index, experts, "experts")).transpose()?;
        let cells = capacity.map(|capacity| Cells::Padded { tokens: index, rows: None, capacity });
        weights = cells.zip(probs).map(|(cells, probs)| cells.gather(probs, steps)).transpose()?;
        add_to_tokens(rows, index, weights, out, steps)?;
        let places = Sort::new(index.reshape(&[1, row_count])?, tokens).places(steps)?;
        steps.serial("list the rows by token", [listed_rows, listed_tokens], |[rows, tokens]| {
            let (rows, tokens) = (rows.row::<i32>(0), tokens.row::<i32>(0));
            for (row, (place, token)) in elements(&places).zip(elements(&index)).enumerate() {
                rows.set(place as usize, row as i32);
                tokens.set(place as usize, token as i32);
            }
            Ok(())
        })?;
    } else {
        let k = share("index", &index, tokens, "tokens")?;
        weights = probs.map(|probs| marked(map, &probs, k, steps)?.gather(probs, steps)).transpose()?;
        add_rows([rows, index.reshape(&[tokens, k])?, out], weights, [None; 2], None, steps)?;
        steps.convert(index, listed_rows)?;
        steps.serial("list the tokens", [listed_tokens], |[tokens]| {
            let tokens = tokens.row::<i32>(0);
            (0..row_count).for_each(|slot| tokens.set(slot, (slot / k) as i32));
            Ok(())
        })?;
    }
    let Some((weights, probs)) = weights.zip(probs) else { return Ok(()) };
    let entry_probs =
        needed("entry_probs", args.entry_probs, (probs.dtype(), &[row_count]), "with probsOptional", steps)?;
    steps.convert(weights.reshape(&[row_count])?, entry_probs)
}

fn unpermute_grad<'a>(args: &MapUnpermuteGrad<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &MapUnpermuteGrad { grad, listed_rows, listed_tokens, map, probs, pads, grad_rows, .. } = args;
    let [tokens, hidden] = restored("grad", &grad, args.restore_shape.as_deref())?;
    let [row_count] = expect::axes("listed_rows", &listed_rows, ["A"])?;
    expect::shape("listed_tokens", &listed_tokens, &[row_count])?;
    typed("grad_rows", &grad_rows, &[grad.dtype()], &[row_count, hidden])?;
    let rows = probs.map(|_| present("rows", args.rows, "with probsOptional")).transpose()?;
    rows.iter().try_for_each(|rows| like("rows", rows, &grad_rows))?;
    let experts = probs.map(|probs| experts_of(&probs, tokens)).transpose()?;

    check_indices("listed_rows", listed_rows, row_count, steps)?;
    let (slots, cells) = if pads {
        check_indices("listed_tokens", listed_tokens, tokens, steps)?;
        let capacity =
            experts.map(|experts| share("listed_rows", &listed_rows, experts, "experts")).transpose()?;
        let cells = capacity.map(|capacity| Cells::Padded {
            tokens: listed_tokens,
            rows: Some(listed_rows),
            capacity,
        });
        (listed_rows.with_axis(1)?, cells)
    } else {
        let k = share("listed_rows", &listed_rows, tokens, "tokens")?;
        (listed_rows.reshape(&[tokens, k])?, probs.map(|probs| marked(map, &probs, k, steps)).transpose()?)
    };
    let weights = cells.zip(probs).map(|(cells, probs)| cells.gather(probs, steps)).transpose()?;
    let backward =
        Backward { grad, rows, slots, weights, tokens: pads.then_some(listed_tokens), assigns: false };
    let products = backward.lower(grad_rows, steps)?.reshape(&[row_count])?;

    let Some((cells, probs)) = cells.zip(probs) else { return Ok(()) };
    let grad_probs = present("grad_probs", args.grad_probs, "with probsOptional")?;
    expect::shape("grad_probs", &grad_probs, probs.shape())?;
    cells.scatter(|entry| products.view().row(0).get(entry), grad_probs, steps)
}
