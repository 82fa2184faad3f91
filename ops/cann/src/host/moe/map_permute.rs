use moe::PERMUTE_BY_MAP;
use opwright_core::DType::{F32, I32};
use opwright_core::{FLOAT, Result, ensure, expect};

use super::check_indices;
use super::map::{Cells, MAP, add_to_tokens, share};
use super::unpermute::add_rows;
use crate::host::{INT32, needed, present, typed};
use crate::lowering::Steps;
use crate::reference;

entry_points! {
    /// Copies each token's row once for each expert that a map marks, sorted by expert and then by token.
    struct MapPermute, MapPermuteValues;
    formula: "permuteTokens[r] = tokens[token(r)]\npermuteProbs[r] = probs[token(r), expert(r)]",
    versions {
        MOE_TOKEN_PERMUTE_WITH_ROUTING_MAP = "aclnnMoeTokenPermuteWithRoutingMap"
            in "aclnn_moe_token_permute_with_routing_map.h";
    }
    parameters {
        /// `[R, H]`.
        x "tokens": tensor(FLOAT),
        /// `[R, E]`. Without `dropAndPad`, every token has K marks.
        map "routingMap": tensor(MAP),
        /// `[R, E]`, of any floating type.
        probs "probsOptional": tensor(FLOAT) = null,
        /// Rounded down, it is the rows A: `R * K`, or with `dropAndPad` `E * C`, where C is at most R.
        row_count "numOutTokens": value(usize),
        /// Whether each expert gets C rows: the first of its marked tokens, and if those are too few, the first of the others.
        pads "dropAndPad": value(bool) = (false),
        /// `[A, H]`, of the tokens' dtype.
        rows "permuteTokensOut": output(FLOAT),
        /// `[A]`, of the dtype of `probsOptional`. Without those it is left alone.
        row_probs "permuteProbsOutOptional": output(FLOAT) = null,
        /// `[A]`: the row of each token's marks in turn, or with `dropAndPad` the token of each row.
        index "sortedIndicesOut": output(INT32),
    }
    lower: permute,
    reference: reference::routing_map::permute,
    samples: reference::routing_map::permute_samples,
}

entry_points! {
    /// The gradients of `aclnnMoeTokenPermuteWithRoutingMap`.
    ///
    /// The sum is kept in f32 and rounded once. Rows that pad an expert count like any other.
    struct MapPermuteGrad, MapPermuteGradValues;
    formula: "tokensGrad[t] = sum(permutedTokensGrad[r] where token(r) = t)\n\
              probsGrad[token(r), expert(r)] = permutedProbsGrad[r], and 0 elsewhere",
    versions {
        MOE_TOKEN_PERMUTE_WITH_ROUTING_MAP_GRAD = "aclnnMoeTokenPermuteWithRoutingMapGrad"
            in "aclnn_moe_token_permute_with_routing_map_grad.h";
    }
    parameters {
        /// `[A, H]`.
        grad "permutedTokensGrad": tensor(FLOAT),
        /// `[A]`, of any floating type.
        grad_row_probs "permutedProbsGradOptional": tensor(FLOAT) = null,
        /// `[A]`, from the forward pass.
        index "sortedIndices": tensor(INT32),
        /// `[R, E]`, as in the forward pass.
        map "routingMap": tensor(MAP),
        /// E.
        experts "expertsNum": value(usize),
        /// R.
        tokens "tokensNum": value(usize),
        /// As in the forward pass.
        pads "dropAndPad": value(bool) = (false),
        /// `[R, H]`, of the gradient's dtype.
        grad_x "tokensGradOut": output(FLOAT),
        /// `[R, E]`, of any floating type. If there are rows but no `permutedProbsGradOptional`, it is left alone.
        grad_probs "probsGradOutOptional": output(FLOAT) = null,
    }
    lower: permute_grad,
    reference: reference::routing_map::permute_grad,
    samples: reference::routing_map::permute_grad_samples,
}

fn permute<'a>(args: &MapPermute<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &MapPermute { x, map, probs, pads, rows, index, .. } = args;
    let [tokens, hidden] = expect::axes("x", &x, ["R", "H"])?;
    let [_, experts] = expect::axes("map", &map, ["R", "E"])?;
    expect::shape("map", &map, &[tokens, experts])?;
    ensure!(i32::try_from(map.len()).is_ok(), Shape, "map", "fewer than 2^31 elements", map);
    probs.iter().try_for_each(|probs| expect::shape("probs", probs, map.shape()))?;
    let owners = if pads { experts } else { tokens };
    let share = args.row_count.checked_div(owners).unwrap_or(0);
    let row_count = share * owners;
    ensure!(
        row_count <= map.len(),
        Value,
        "row_count",
        format!("at most {}, which is R * E", map.len()),
        args.row_count
    );
    typed("rows", &rows, &[x.dtype()], &[row_count, hidden])?;
    expect::shape("index", &index, &[row_count])?;

    let marks = (!pads).then(|| Cells::marked(map, share, steps)).transpose()?;
    let slots = steps.scratch(I32, map.shape())?;
    let ends = steps.scratch(I32, &[experts])?;
    let row_tokens = if pads { index } else { steps.scratch(I32, &[row_count])? };
    let row_weights = steps.scratch(F32, &[row_count])?;
    steps.call(
        &PERMUTE_BY_MAP,
        args![x, routing_map: map, row_count, weights: probs, drop_and_pad: pads],
        &[rows, slots, ends, row_tokens, row_weights],
    )?;
    if let Some(marks) = marks {
        steps.serial("list the rows", [index], |[index]| {
            let index = index.row::<i32>(0);
            marks.for_each(|entry, token, expert| index.set(entry, slots.view().get(token, expert)));
            Ok(())
        })?;
    }
    let Some(probs) = probs else { return Ok(()) };
    let row_probs =
        needed("row_probs", args.row_probs, (probs.dtype(), &[row_count]), "with probsOptional", steps)?;
    steps.convert(row_weights, row_probs)
}

fn permute_grad<'a>(args: &MapPermuteGrad<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &MapPermuteGrad { grad, index, map, experts, tokens, pads, grad_x, .. } = args;
    let [row_count, hidden] = expect::axes("grad", &grad, ["A", "H"])?;
    expect::shape("index", &index, &[row_count])?;
    expect::shape("map", &map, &[tokens, experts])?;
    typed("grad_x", &grad_x, &[grad.dtype()], &[tokens, hidden])?;
    let share = if pads {
        share("index", &index, experts, "experts")?
    } else {
        share("index", &index, tokens, "tokens")?
    };
    let mut grad_probs = args.grad_probs.filter(|_| row_count == 0);
    if let Some(grad_row_probs) = &args.grad_row_probs {
        expect::shape("grad_row_probs", grad_row_probs, &[row_count])?;
        grad_probs = Some(present("grad_probs", args.grad_probs, "with permutedProbsGradOptional")?);
    }
    grad_probs.iter().try_for_each(|grad_probs| expect::shape("grad_probs", grad_probs, map.shape()))?;

    check_indices("index", index, if pads { tokens } else { row_count }, steps)?;
    let cells = match (grad_probs, pads) {
        (None, _) => None,
        (Some(_), true) => Some(Cells::Padded { tokens: index, rows: None, capacity: share }),
        (Some(_), false) => Some(Cells::marked(map, share, steps)?),
    };
    if pads {
        add_to_tokens(grad, index, None, grad_x, steps)?;
    } else {
        add_rows([grad, index.reshape(&[tokens, share])?, grad_x], None, [None; 2], None, steps)?;
    }
    let Some((cells, grad_probs)) = cells.zip(grad_probs) else { return Ok(()) };
    // With no rows, their gradient is empty and has been taken for null. That of the probabilities is then all zeros.
    let by_row = match args.grad_row_probs {
        Some(by_row) => steps.in_dtype(by_row, F32)?,
        None => steps.scratch(F32, &[0])?,
    };
    let row_of = |entry| if pads { entry } else { index.view().get::<i32>(0, entry) as usize };
    cells.scatter(|entry| by_row.view().get(0, row_of(entry)), grad_probs, steps)
}
