use opwright_core::DType::F32;
use opwright_core::{FLOAT, Result, choice, ensure, expect};
use posembedding::{ROPE, ROPE_BACKWARD, ROPE_IN_PLACE};

use crate::host::{HALVES, like, present, selector, typed, unsupported};
use crate::lowering::{Numbers, Operand, Row, Steps};
use crate::reference;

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
    /// `aclnnRotaryPositionEmbedding` in mode 3: it reads neighbouring pairs, and writes halves.
    struct InterleaveRope, InterleaveRopeValues;
    formula: "out[i] = x[2i] * cos[i] - x[2i + 1] * sin[i]\n\
              out[D/2 + i] = x[2i + 1] * cos[D/2 + i] + x[2i] * sin[D/2 + i]",
    versions {
        INTERLEAVE_ROPE = "aclnnInterleaveRope" in "aclnn_interleave_rope.h";
    }
    parameters {
        /// `[B, N, S, D]`.
        x "x": tensor(HALVES),
        /// Of x's dtype and shape, but any axis before D may be 1.
        cos "cos": tensor(HALVES),
        /// Like `cos`.
        sin "sin": tensor(HALVES),
        /// Like x. It may be x.
        out "out" mut: output(HALVES.may_replace(&["x"])),
    }
    lower: interleave_rope,
    reference: reference::rotary::interleave_rope,
    samples: reference::rotary::interleave_rope_samples,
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
        /// Like `cos`. Without x it is left alone.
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
    if mode == REORDERED {
        return steps.call(&ROPE, args![x, cos, sin, deinterleave: true], &[out]);
    }
    pairing.rotate(false, [x, cos, sin, out], steps)
}

fn interleave_rope<'a>(
    &InterleaveRope { x, cos, sin, out, definition }: &InterleaveRope<'a>,
    steps: &mut Steps<'a>,
) -> Result<()> {
    rotary(&Rotary { x, cos, sin, mode: REORDERED, out, definition }, steps)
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

    let Some(x) = x else { return Ok(()) };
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
