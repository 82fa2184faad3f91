//! Runs a case, and decides whether what happened was allowed.

use opwright::check::{self, Format};
use opwright::{
    Context, DType, Draw, Error, Expected, Hardware, Kind, Layout, Plan, Result, Value, View, ViewMut,
};
use opwright_core::reference::Array;

use super::{Case, Dice, MOST_ELEMENTS, Operand, Placed, Strides};
use crate::guarded::{Flush, Guarded};

/// A call that needs more is planned, and not run.
const MOST_WORKSPACE: usize = 64 << 20;

/// The things that may become of a call. Anything else is a panic.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// It has its reference's results.
    Matched,
    /// It gave this error, and wrote nothing.
    Refused(Error),
    /// It is valid, but too large to be compared.
    Vast,
}

impl Case {
    /// Runs it once, on tensors with such strides against guard pages. `tell` is given the call first.
    pub fn judge(
        &self,
        context: &Context,
        strides: Strides,
        dice: &mut Dice,
        tell: impl FnOnce(String),
    ) -> Outcome {
        self.try_judge(context, strides, dice, tell).unwrap_or_else(Outcome::Refused)
    }

    fn try_judge(
        &self,
        context: &Context,
        strides: Strides,
        dice: &mut Dice,
        tell: impl FnOnce(String),
    ) -> Result<Outcome> {
        let definition = self.definition;
        let plain = self.args.iter().map(|value| value.try_map(|operand| place(operand, strides, dice)));
        let mut inputs = plain.collect::<Result<Vec<_>>>()?;
        let views: Vec<_> = inputs.iter().map(|value| value.map(Placed::view)).collect();
        let given = definition.params.iter().zip(&views).filter(|(_, value)| !matches!(value, Value::Absent));
        let given: Vec<_> = given.map(|(param, value)| format!("{}={value}", param.name)).collect();
        tell(format!("{}({}) on {}", definition.name, given.join(", "), context.token().isa()));

        let mut hardware = Hardware::new(context.token().isa(), dice.pick(&[1, 3]));
        (hardware.cache, hardware.grain) = dice.pick(&[(hardware.cache, hardware.grain), (16 << 10, 1)]);
        let plan = Plan::for_views(definition, &views, None, &hardware).map_err(|error| self.named(error))?;
        let layouts = || plan.args().iter().flat_map(Value::tensors).chain(plan.outputs());
        if plan.workspace_size() > MOST_WORKSPACE || layouts().any(|layout| layout.len() > MOST_ELEMENTS) {
            return Ok(Outcome::Vast);
        }
        // An empty tensor may still have more rows than a reference can count.
        let is_countable =
            |layout: &Layout| layout.shape().iter().map(|&n| n.max(1)).product::<usize>() <= MOST_ELEMENTS;
        let mut arrays: Vec<_> = views.iter().map(|value| value.map(Array::new)).collect();

        let described: Vec<_> = definition.outputs_for(&views).collect();
        // Packed, even an empty row takes some bytes.
        let has_packed =
            layouts().all(is_countable) && self.pack_some(&mut inputs, &mut arrays, context, dice)?;
        // The rows of a quantised table have another dtype than those of the plain one.
        let as_packed = inputs.iter().map(|value| value.map(|placed| *placed.view().layout()));
        let inferred = if has_packed {
            definition.infer(&as_packed.collect::<Vec<_>>())?
        } else {
            plan.outputs().to_vec()
        };

        let mut outputs = Vec::new();
        for (output, layout) in described.into_iter().zip(&inferred) {
            let (blank, strides) =
                (Operand::blank(layout), if output.dense { Strides::Dense } else { strides });
            outputs.push(Placed::new(&blank.tensor()?, &blank.shape, strides, dice)?);
        }
        let mut call = Run { case: self, inputs, outputs };
        let has_results = call.results().any(|result| !result.is_empty());
        // Attention owes each key a score, even where heads have no elements.
        let scores_keys = has_results && definition.name.to_lowercase().contains("attention");
        if scores_keys && !layouts().all(is_countable) {
            return Ok(Outcome::Vast);
        }
        call.run(context, &hardware)?;
        if !layouts().all(is_countable) {
            return Ok(Outcome::Vast);
        }
        if !has_results {
            return Ok(Outcome::Matched);
        }
        let expected = definition.reference_of(&arrays).expect("the kernel took the call");
        call.compare(&expected);
        let is_tame = arrays.iter().flat_map(Value::tensors).all(Array::is_finite)
            && expected.iter().flatten().all(|x| (x.value + x.slack).is_finite());

        // Conformance adds quantised weights, results in place, and the same bits on any number of threads.
        let takes_bytes = self.operands().any(|operand| operand.stored.dtype == DType::U8);
        if is_tame && !has_packed && !takes_bytes && dice.one_in(8) && !definition.outputs.is_empty() {
            let views: Vec<_> = call.inputs.iter().map(|value| value.map(Placed::view)).collect();
            check::case(definition, &views, &[context.token()], context.executor()).unwrap();
        }
        Ok(Outcome::Matched)
    }

    /// Returns whether any weight was packed. Random blocks may take its place, and then that of its array too.
    fn pack_some(
        &self,
        inputs: &mut [Value<Placed>],
        arrays: &mut [Value<Array>],
        context: &Context,
        dice: &mut Dice,
    ) -> Result<bool> {
        let mut any = false;
        for ((param, value), array) in self.definition.params.iter().zip(inputs).zip(arrays) {
            let Value::Tensor(weight) = value else { continue };
            let plain = weight.view();
            if !param.kind.accepts().is_some_and(|accepts| accepts.packable) || !plain.dtype().is_float() {
                continue;
            }
            let fitting = if plain.is_empty() { Vec::new() } else { Format::fitting(plain.width()) };
            let format = if !fitting.is_empty() && dice.one_in(2) {
                dice.pick(&fitting)
            } else if dice.one_in(3) {
                Format::Floats
            } else {
                continue;
            };
            let packed = format.pack(plain, &mut Draw::new(DType::F32, 2), context)?;
            if format != Format::Floats {
                *array = Value::Tensor(format.values(packed.view(), plain.dtype(), context)?);
            }
            *weight = Placed::new(&packed, packed.shape(), Strides::Dense, dice)?;
            any = true;
        }
        Ok(any)
    }

    fn named(&self, error: Error) -> Error {
        assert_eq!(error.operator(), Some(self.definition.name), "{error}");
        assert!(!error.argument().is_empty(), "{error}");
        error
    }
}

/// Bytes may be a packed weight, which has to be dense.
fn place(operand: &Operand, strides: Strides, dice: &mut Dice) -> Result<Placed> {
    let strides = if operand.stored.dtype == DType::U8 && (strides != Strides::Any || !dice.one_in(4)) {
        Strides::Dense
    } else {
        strides
    };
    Placed::new(&operand.tensor()?, &operand.shape, strides, dice)
}

/// The tensors of a case, in memory.
struct Run<'a> {
    case: &'a Case,
    inputs: Vec<Value<Placed>>,
    outputs: Vec<Placed>,
}

impl Run<'_> {
    /// Each tensor, and whether the call writes it.
    fn tensors(&self) -> impl Iterator<Item = (&Placed, bool)> {
        let inputs = self.case.definition.params.iter().zip(&self.inputs).flat_map(|(param, value)| {
            value.tensors().iter().map(|placed| (placed, matches!(param.kind, Kind::Updated(_))))
        });
        self.outputs.iter().map(|placed| (placed, true)).chain(inputs)
    }

    /// The outputs, and then the arguments that are updated in place.
    fn results(&self) -> impl Iterator<Item = View<'_>> {
        self.tensors().filter(|(_, written)| *written).map(|(placed, _)| placed.view())
    }

    fn run(&mut self, context: &Context, hardware: &Hardware) -> Result<()> {
        let (definition, before) =
            (self.case.definition, self.tensors().map(|(placed, _)| placed.snapshot()));
        let before: Vec<_> = before.collect();
        let mut args: Vec<Value<View>> = Vec::new();
        for (param, value) in definition.params.iter().zip(&self.inputs) {
            args.push(value.try_map(|placed| {
                let view = placed.view();
                if !matches!(param.kind, Kind::Updated(_)) {
                    return Ok(view);
                }
                // SAFETY: the memory is writable, and this view goes to the one call below.
                unsafe { Ok(ViewMut::from_raw(view.as_ptr().cast_mut(), *view.layout())?.into_updated()) }
            })?);
        }
        let mut outputs = self.outputs.iter_mut().map(Placed::view_mut).collect::<Result<Vec<_>>>()?;
        let result = Plan::for_views(definition, &args, Some(&outputs), hardware).and_then(|plan| {
            let mut workspace = Guarded::new(plan.workspace_size(), Flush::End);
            plan.run_values(context, &args, &mut outputs, workspace.as_bytes_mut())
        });
        for (index, ((placed, written), before)) in self.tensors().zip(before).enumerate() {
            let is_intact = if written && result.is_ok() {
                placed.has_gaps_of(before)
            } else {
                placed.snapshot() == before
            };
            assert!(
                is_intact,
                "tensor {index}, counting outputs first, was written; the call gave {result:?}"
            );
        }
        result.map_err(|error| self.case.named(error))
    }

    /// NaN and the infinities stand for each other, and an element whose bound they have reached may be
    /// anything. Whatever does not depend on them must still be right.
    fn compare(&self, expected: &[Vec<Expected>]) {
        let results: Vec<_> = self.results().collect();
        assert_eq!(results.len(), expected.len());
        for (index, (result, expected)) in results.iter().zip(expected).enumerate() {
            assert_eq!(result.len(), expected.len());
            for (at, (got, expected)) in result.to_f64().into_iter().zip(expected).enumerate() {
                let is_spoilt =
                    if expected.value.is_finite() { !expected.slack.is_finite() } else { !got.is_finite() };
                let is_right = expected.admits(got, result.dtype()) || is_spoilt;
                assert!(is_right, "element {at} of result {index} is {got}, not {expected:?}");
            }
        }
    }
}
