//! Rotary position embedding. D is the size of a head.

use std::sync::Arc;

use opwright_core::DType::F32;
use opwright_core::{FLOAT, INDEX, Result, choice, ensure, expect};
use posembedding::{ROPE, ROPE_BACKWARD, ROPE_IN_PLACE};

use super::moe::index_in;
use super::{absent, like, present, selector, typed, unsupported};
use crate::lowering::{Numbers, Operand, Row, Steps};
use crate::reference;

operators! {
    posembedding/rotary_position_embedding: EntryPoints(&[&ROTARY_POSITION_EMBEDDING]),
    posembedding/rotary_position_embedding_grad: EntryPoints(&[&ROTARY_POSITION_EMBEDDING_GRAD]),
    posembedding/apply_rotary_pos_emb: EntryPoints(&[&APPLY_ROTARY_POS_EMB, &APPLY_ROTARY_POS_EMB_V2]),
    posembedding/rope_with_sin_cos_cache: EntryPoints(&[&ROPE_WITH_SIN_COS_CACHE]),
}

choice! {
    /// Which features of a head are a pair.
    pub enum Pairing {
        /// i and i + D/2.
        Half = "half",
        /// 2i and 2i + 1.
        Interleave = "interleave",
        /// As `Half`, within each half.
        Quarter = "quarter",
    }
}

/// The mode that puts the even features before the odd ones, and then pairs the halves.
const REORDERED: usize = 3;

entry_points! {
    /// Rotates pairs of features.
    ///
    /// The tables have an entry for every feature, and the two of a pair may differ.
    struct Rotary, RotaryValues;
    formula: "out[a] = x[a] * cos[a] - x[b] * sin[a]\nout[b] = x[b] * cos[b] + x[a] * sin[b]",
    versions {
        ROTARY_POSITION_EMBEDDING = "aclnnRotaryPositionEmbedding" in "aclnn_rotary_position_embedding.h";
    }
    parameters {
        /// Four axes, the last of them D.
        x "x": tensor(FLOAT),
        /// Of x's dtype and shape, but any axis before D may be 1.
        cos "cos": tensor(FLOAT),
        /// Like `cos`.
        sin "sin": tensor(FLOAT),
        /// The pairs (a, b): (i, i + D/2) for 0, (2i, 2i + 1) for 1, and for 2 as 0 within each half. 3 puts
        /// the even features before the odd ones, and is then as 0.
        mode "mode": value(usize) = (0),
        /// Like x. It may be x.
        out "out" mut: output(FLOAT.may_replace(&["x"])),
    }
    lower: rotary,
    reference: reference::rotary::rotary,
    samples: reference::rotary::rotary_samples,
}

entry_points! {
    /// The gradients of `aclnnRotaryPositionEmbedding`.
    struct RotaryGrad, RotaryGradValues;
    formula: "dx[a] = dy[a] * cos[a] + dy[b] * sin[b]\ndx[b] = dy[b] * cos[b] - dy[a] * sin[a]\n\
              dcos = sum(dy * x)\ndsin[a] = -sum(dy[a] * x[b])\ndsin[b] = sum(dy[b] * x[a])",
    versions {
        ROTARY_POSITION_EMBEDDING_GRAD = "aclnnRotaryPositionEmbeddingGrad"
            in "aclnn_rotary_position_embedding_grad.h";
    }
    parameters {
        /// The gradient of the result.
        dy "dy": tensor(FLOAT),
        /// As in the forward call.
        cos "cos": tensor(FLOAT),
        /// As in the forward call.
        sin "sin": tensor(FLOAT),
        /// As in the forward call. Without it the tables get no gradients.
        x "xOptional": tensor(FLOAT) = null,
        /// As in the forward call.
        mode "mode": value(usize) = (0),
        /// Like dy.
        dx "dxOut": output(FLOAT),
        /// Like `cos`. Without x it is null or empty.
        dcos "dcosOut": output(FLOAT) = null,
        /// Likewise.
        dsin "dsinOut": output(FLOAT) = null,
    }
    lower: rotary_grad,
    reference: reference::rotary::rotary_grad,
    samples: reference::rotary::rotary_grad_samples,
}

entry_points! {
    /// Rotates queries and keys in place.
    struct ApplyRotary, ApplyRotaryValues;
    formula: "x[a], x[b] = x[a] * cos[a] - x[b] * sin[a], x[b] * cos[b] + x[a] * sin[b]",
    versions {
        ///
        /// The pairs (a, b) are (i, i + D/2).
        APPLY_ROTARY_POS_EMB = "aclnnApplyRotaryPosEmb" in "aclnn_apply_rotary_pos_emb.h",
            Version::without("pairing");
        APPLY_ROTARY_POS_EMB_V2 = "aclnnApplyRotaryPosEmbV2" in "aclnn_apply_rotary_pos_emb_v2.h";
    }
    parameters {
        /// `[B, S, heads, D]`, or as the layout says.
        q "queryRef" mut: updated(FLOAT),
        /// Likewise, with heads of its own.
        k "keyRef" mut: updated(FLOAT),
        /// Likewise, with one head. B and S may be 1.
        cos "cos": tensor(FLOAT),
        /// Like `cos`.
        sin "sin": tensor(FLOAT),
        /// 1 for BSND, 2 for SBND, 3 for BNSD.
        layout "layout": value(i64) = (1),
        /// The pairs (a, b): (i, i + D/2), (2i, 2i + 1), or the first within each half.
        pairing "rotaryMode" mut: value(Pairing) = (Pairing::Half),
    }
    lower: apply_rotary,
    reference: reference::rotary::apply_rotary,
    samples: reference::rotary::apply_rotary_samples,
}

entry_points! {
    /// Rotates queries and keys by the angles that a table has for each token's position.
    ///
    /// Only the first `rot` features of each head rotate. The rest are copied.
    struct CachedRope, CachedRopeValues;
    formula: "cos, sin = split(cosSinCache[positions[t]])\n\
              x[a], x[b] = x[a] * cos[i] - x[b] * sin[i], x[b] * cos[i] + x[a] * sin[i]",
    versions {
        ROPE_WITH_SIN_COS_CACHE = "aclnnRopeWithSinCosCache" in "aclnn_rope_with_sin_cos_cache.h";
    }
    parameters {
        /// `[T]`, or `[3, T]` with sections.
        positions "positions": tensor(INDEX),
        /// `[T, heads * headSize]`.
        q "queryIn": tensor(FLOAT),
        /// Likewise, with heads of its own.
        k "keyIn": tensor(FLOAT),
        /// `[positions, rot]`, of the queries' dtype: rot/2 cosines, and then as many sines.
        cache "cosSinCache": tensor(FLOAT),
        /// How many pairs take their position from each row of `positions`. A first one of 0 is as null.
        sections "mropeSection": value(Arc<[i64]>) = null,
        /// At least rot.
        size "headSize": value(usize),
        /// Whether pair i is (i, i + rot/2), or else (2i, 2i + 1).
        neox "isNeoxStyle": value(bool) = (true),
        /// Like `queryIn`. It may be that.
        q_out "queryOut" mut: output(FLOAT.may_replace(&["queryIn"])),
        /// Like `keyIn`. It may be that.
        k_out "keyOut" mut: output(FLOAT.may_replace(&["keyIn"])),
    }
    lower: cached_rope,
    reference: reference::rotary::cached_rope,
    samples: reference::rotary::cached_rope_samples,
}

impl Pairing {
    fn of(mode: usize) -> Result<Self> {
        Ok(Self::ALL[selector("mode", mode, REORDERED)? % REORDERED])
    }

    fn check(self, name: &str, x: &Operand, [cos, sin]: [Operand; 2]) -> Result<()> {
        let ([.., size], parts) =
            (expect::axes(name, x, ["_", "_", "_", "D"])?, if self == Self::Quarter { 4 } else { 2 });
        ensure!(size.is_multiple_of(parts), Shape, name, format!("a D that is a multiple of {parts}"), x);
        expect::dtype("cos", &cos, x.dtype())?;
        ensure!(
            cos.rank() == 4 && cos.width() == size,
            Shape,
            "cos",
            format!("four axes, the last of {size}"),
            cos
        );
        expect::broadcasts("cos", &cos, x.shape())?;
        like("sin", &sin, &cos)
    }

    /// A tensor as the native operators take it: a quarter's halves are rows of their own.
    fn rows(self, tensor: Operand) -> Result<Operand> {
        match (self, tensor.shape()) {
            (Self::Quarter, &[a, b, c, size]) => tensor.reshape(&[a, b, c, 2, size / 2]),
            _ => Ok(tensor),
        }
    }

    /// `rope` or its backward pass.
    fn rotate(self, back: bool, [x, cos, sin, out]: [Operand; 4], steps: &mut Steps) -> Result<()> {
        let (x, cos, sin, out) = (self.rows(x)?, self.rows(cos)?, self.rows(sin)?, self.rows(out)?);
        let interleaved = self == Self::Interleave;
        match back {
            false => steps.call(&ROPE, args![x, cos, sin, interleaved], &[out]),
            true => steps.call(&ROPE_BACKWARD, args![grad: x, cos, sin, interleaved], &[out]),
        }
    }

    /// The other feature of a pair, and whether that is the first of the two.
    fn partner(self, feature: usize, size: usize) -> (usize, bool) {
        let apart = [size / 2, 1, size / 4][self as usize];
        if (feature / apart).is_multiple_of(2) { (feature + apart, false) } else { (feature - apart, true) }
    }
}

/// Puts the even features before the odd ones, or `back`.
fn reorder(from: Operand, to: Operand, back: bool, steps: &mut Steps) -> Result<()> {
    steps.rows("reorder the features", [to], &|row, [to]| {
        let from = from.row(row);
        for (feature, sorted) in
            (0..to.len()).map(|feature| (feature, feature / 2 + feature % 2 * (to.len() / 2)))
        {
            if back { to.set(feature, from.get(sorted)) } else { to.set(sorted, from.get(feature)) }
        }
    })
}

/// x as the pairs of `mode` see it.
fn paired<'a>(x: Operand<'a>, mode: usize, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
    if mode != REORDERED {
        return Ok(x);
    }
    let reordered = steps.scratch(x.dtype(), x.shape())?;
    reorder(x, reordered, false, steps).map(|()| reordered)
}

fn rotary<'a>(&Rotary { x, cos, sin, mode, out, .. }: &Rotary<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let pairing = Pairing::of(mode)?;
    pairing.check("x", &x, [cos, sin])?;
    like("out", &out, &x)?;
    let x = paired(x, mode, steps)?;
    pairing.rotate(false, [x, cos, sin, out], steps)
}

fn rotary_grad<'a>(
    &RotaryGrad { dy, cos, sin, x, mode, dx, dcos, dsin, .. }: &RotaryGrad<'a>,
    steps: &mut Steps<'a>,
) -> Result<()> {
    let pairing = Pairing::of(mode)?;
    pairing.check("dy", &dy, [cos, sin])?;
    like("dx", &dx, &dy)?;
    let rotated = if mode == REORDERED { steps.scratch(dx.dtype(), dx.shape())? } else { dx };
    pairing.rotate(true, [dy, cos, sin, rotated], steps)?;
    if mode == REORDERED {
        reorder(rotated, dx, true, steps)?;
    }

    let Some(x) = x else {
        absent("dcos", &dcos, " without xOptional")?;
        return absent("dsin", &dsin, " without xOptional");
    };
    let (dcos, dsin) = (present("dcos", dcos, "with xOptional")?, present("dsin", dsin, "with xOptional")?);
    like("x", &x, &dy)?;
    like("dcos", &dcos, &cos)?;
    like("dsin", &dsin, &cos)?;
    let (x, size) = (paired(x, mode, steps)?, x.width());
    let sums = steps.scratch(F32, &[cos.rows(), 3 * size])?;
    steps.rows("sum over the broadcast axes", [sums, dcos, dsin], &|row, [sums, dcos, dsin]| {
        let [of_cos, of_sin, turned] = [0, 1, 2].map(|part| sums.slice(part * size..(part + 1) * size));
        let add = |sums: Row, x: Numbers, dy: Numbers| {
            sums.compute([sums.numbers(), x, dy], |[sum, x, dy]| sum + x * dy)
        };
        sums.clear();
        for row in rows_sharing(row, cos.shape(), x.shape()) {
            let x = x.row(row);
            for (feature, (partner, second)) in
                (0..size).map(|feature| (feature, pairing.partner(feature, size)))
            {
                turned.set(feature, if second { x.get(partner) } else { -x.get(partner) });
            }
            add(of_cos, x, dy.row(row));
            add(of_sin, turned.numbers(), dy.row(row));
        }
        dcos.convert(of_cos.numbers());
        dsin.convert(of_sin.numbers());
    })
}

/// The rows of a tensor of the shape `whole` that one row of a `table` is broadcast to.
fn rows_sharing(row: usize, table: &[usize], whole: &[usize]) -> impl Iterator<Item = usize> {
    let own = [row / table[2] / table[1], row / table[2] % table[1], row % table[2]];
    let along =
        move |axis: usize| if table[axis] == whole[axis] { own[axis]..own[axis] + 1 } else { 0..whole[axis] };
    along(0).flat_map(move |a| {
        along(1).flat_map(move |b| along(2).map(move |c| (a * whole[1] + b) * whole[2] + c))
    })
}

fn apply_rotary<'a>(
    &ApplyRotary { q, k, cos, sin, layout, pairing, .. }: &ApplyRotary<'a>,
    steps: &mut Steps<'a>,
) -> Result<()> {
    if !(1..=3).contains(&layout) {
        return Err(unsupported("layout", "1 (BSND), 2 (SBND) or 3 (BNSD)", layout));
    }
    pairing.check("q", &q, [cos, sin])?;
    let heads = if layout == 3 { 1 } else { 2 };
    let mut shape = expect::axes("q", &q, ["_"; 4])?;
    shape[heads] = expect::axes("k", &k, ["_", "_", "_", "D"])?[heads];
    typed("k", &k, &[q.dtype()], &shape)?;
    ensure!(cos.shape()[heads] == 1, Shape, "cos", format!("one head, on axis {heads}"), cos);
    let [q, k, cos, sin] = [q, k, cos, sin].map(|tensor| pairing.rows(tensor));
    let interleaved = pairing == Pairing::Interleave;
    steps.call(&ROPE_IN_PLACE, args![q: q?, k: k?, cos: cos?, sin: sin?, interleaved], &[])
}

fn cached_rope<'a>(args: &CachedRope<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &CachedRope { positions, q, k, cache, size, neox, q_out, k_out, .. } = args;
    let ([tokens, _], [known, rotated]) = (
        expect::axes("q", &q, ["T", "heads * headSize"])?,
        expect::axes("cache", &cache, ["positions", "rot"])?,
    );
    ensure!(size > 0, Value, "size", "1 or more", size);
    expect::dtype("cache", &cache, q.dtype())?;
    ensure!(
        rotated <= size && rotated.is_multiple_of(2),
        Shape,
        "cache",
        format!("an even width of at most {size}"),
        cache
    );
    let (half, sections) = (
        rotated / 2,
        args.sections.as_deref().filter(|sections| sections.first().is_some_and(|&first| first != 0)),
    );
    let mut ends = [half; 3];
    if let Some(sections) = sections {
        let fits = sections.len() == 3 && sections.iter().all(|pairs| (0..=half as i64).contains(pairs));
        let expected = || format!("three counts that add up to {half}");
        ensure!(
            fits && sections.iter().sum::<i64>() == half as i64,
            Value,
            "sections",
            expected(),
            format!("{sections:?}")
        );
        (ends[0], ends[1]) = (sections[0] as usize, (sections[0] + sections[1]) as usize);
    }
    expect::shape("positions", &positions, &[3, tokens][usize::from(sections.is_none())..])?;

    steps.serial("check the positions", [], |[]| {
        (0..positions.len())
            .try_for_each(|at| index_in("positions", &positions, at, 0..known as i64).map(drop))
    })?;
    let (cos, sin) =
        (steps.scratch(q.dtype(), &[tokens, 1, rotated])?, steps.scratch(q.dtype(), &[tokens, 1, rotated])?);
    steps.rows("look up the angles", [cos, sin], &|token, tables| {
        for (section, pairs) in [0..ends[0], ends[0]..ends[1], ends[1]..half]
            .into_iter()
            .enumerate()
            .filter(|(_, pairs)| !pairs.is_empty())
        {
            let angles = cache.row(positions.integer(section * tokens + token) as usize);
            for (table, angles) in
                tables.iter().zip([0, half].map(|first| angles.slice(first + pairs.start..first + pairs.end)))
            {
                match neox {
                    true => [0, half].iter().for_each(|first| {
                        table.slice(first + pairs.start..first + pairs.end).convert(angles)
                    }),
                    false => {
                        (0..2 * pairs.len()).for_each(|i| table.set(2 * pairs.start + i, angles.get(i / 2)))
                    }
                }
            }
        }
    })?;
    for ([name, out_name], x, out) in [(["q", "q_out"], q, q_out), (["k", "k_out"], k, k_out)] {
        let shape = [tokens, x.width() / size, size];
        typed(name, &x, &[q.dtype()], &[tokens, shape[1] * size])?;
        like(out_name, &out, &x)?;
        steps.call(
            &ROPE,
            args![x: x.reshape(&shape)?, cos, sin, interleaved: !neox],
            &[out.reshape(&shape)?],
        )?;
    }
    Ok(())
}
