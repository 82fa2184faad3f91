//! Conformance: an operator's sample cases against its `f64` reference, under hostile conditions.
//!
//! The test suite and `opwright check` both run this. Every case runs with its tensors dense,
//! padded, transposed and reversed, with plain, packed and quantised weights, with GGUF's block formats
//! where K allows them, and in place where that is allowed.
//!
//! Outputs, padding and workspace start as NaN, and every byte around them must survive. Each run is
//! repeated on several threads with a tiny cache, and must give the same bits.

mod gpu;
mod mirrors;
mod npu;
mod placed;
#[cfg(feature = "gmm")]
mod weights;

use std::fmt;

use opwright_core::reference::Expected;
use opwright_core::{
    Context, DType, Definition, Draw, Executor, Hardware, Kind, Plan, Serial, Tensor, Token, Value, View,
};
use opwright_device::Stream;

#[cfg(feature = "gmm")]
#[doc(hidden)]
pub use self::gpu::packed_case_on_gpu;
#[doc(hidden)]
pub use self::gpu::thinned_samples_on_gpu;
pub use self::gpu::{case_on_gpu, samples_on_gpu};
pub use self::npu::{case_on_npu, samples_on_npu};
use self::placed::{Placed, Placement, Skew};
#[cfg(feature = "gmm")]
use self::weights::Floats;
#[cfg(feature = "gmm")]
#[doc(hidden)]
pub use self::weights::Format;

/// The first case that went wrong.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The call, with its arguments and the conditions.
    pub case: String,
    /// What was wrong.
    pub fault: String,
}

impl Failure {
    fn new(definition: &Definition, args: &[Value<View>], conditions: &str, fault: Fault) -> Self {
        let given = definition.params.iter().zip(args).filter(|(_, value)| !matches!(value, Value::Absent));
        let given: Vec<_> = given.map(|(param, value)| format!("{}={value}", param.name)).collect();
        Self {
            case: format!("{}({}){conditions}", definition.name, given.join(", ")),
            fault: fault.to_string(),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.case, self.fault)
    }
}

impl std::error::Error for Failure {}

/// Why a run failed: the library's own error, or a description of a wrong result.
type Fault = Box<dyn std::error::Error>;

/// Checks every sample of an operator in each floating type, and returns how many there were.
pub fn samples(
    definition: &'static Definition,
    tokens: &[Token],
    executor: &dyn Executor,
    seed: u64,
) -> Result<usize, Failure> {
    let mut count = 0;
    for &dtype in DType::FLOATS {
        for sample in definition.samples(&mut Draw::new(dtype, seed)) {
            let args: Vec<_> = sample.iter().map(|value| value.map(Tensor::view)).collect();
            case(definition, &args, tokens, executor)?;
            count += 1;
        }
    }
    Ok(count)
}

/// Checks one valid call, whose weights must be plain.
pub fn case(
    definition: &'static Definition,
    args: &[Value<View>],
    tokens: &[Token],
    executor: &dyn Executor,
) -> Result<(), Failure> {
    let fail = |conditions: &str, fault| Failure::new(definition, args, conditions, fault);
    let expected = definition.reference(args).map_err(|error| fail("", error.into()))?;
    let check = |args: &[Value<View>], variant, expected: &[_], weights: &str| {
        tokens.iter().try_for_each(|&token| {
            let mut crowded = Hardware::new(token.isa(), 3);
            (crowded.cache, crowded.shared_cache, crowded.grain) = (16 << 10, 0, 1);
            let alone = Target::Cpu(Context::with_token(&Serial, token), Hardware::new(token.isa(), 1));
            let targets = [alone, Target::Cpu(Context::with_token(executor, token), crowded)];
            let checked = Run { definition, args, variant }.check(expected, &targets);
            checked.map_err(|fault| fail(&format!(" on {}, {variant:?}{weights}", token.isa()), fault))
        })
    };
    Variant::all(definition).into_iter().try_for_each(|variant| check(args, variant, &expected, ""))?;

    // Only operators that need this family have weights.
    #[cfg(feature = "gmm")]
    for formats in weights::rounds(definition, args) {
        let weights = weights::describe(&formats);
        let context = Context::with_token(executor, Token::best());
        let packed = weights::Packed::new(definition, args, &formats, Floats::Packed, &context)
            .map_err(|error| fail(&weights, error.into()))?;
        let args: Vec<_> = packed.args.iter().map(|value| value.map(Tensor::view)).collect();
        let expected = packed.expected.as_ref().unwrap_or(&expected);
        check(&args, Variant::Placed(Placement::Padded), expected, &weights)?;
        if packed.expected.is_none() {
            check(&args, Variant::Placed(Placement::Dense), expected, &weights)?;
        }
    }
    Ok(())
}

/// The conditions of one run.
#[derive(Clone, Copy, Debug)]
enum Variant {
    Placed(Placement),
    /// The output with this index is written over the argument with that one.
    InPlace(usize, usize),
}

impl Variant {
    fn all(definition: &Definition) -> Vec<Self> {
        let mut all = Placement::ALL.map(Self::Placed).to_vec();
        for (index, output) in definition.outputs.iter().enumerate() {
            let replaced =
                definition.params.iter().enumerate().filter(|(_, p)| output.may_replace.contains(&p.name));
            all.extend(replaced.map(|(arg, _)| Self::InPlace(index, arg)));
        }
        all
    }

    fn placement(self) -> Placement {
        match self {
            Self::Placed(placement) => placement,
            Self::InPlace(..) => Placement::Padded,
        }
    }
}

fn is_weight(kind: Kind) -> bool {
    kind.accepts().is_some_and(|accepts| accepts.packable)
}

struct Run<'a> {
    definition: &'static Definition,
    args: &'a [Value<View<'a>>],
    variant: Variant,
}

#[derive(Clone, Copy)]
enum Target<'a> {
    Cpu(Context<'a>, Hardware),
    Gpu(&'a Stream),
    Npu(&'a opwright_device::ascend::Stream),
}

impl Run<'_> {
    /// All the targets must give the same bits.
    fn check(&self, expected: &[Vec<Expected>], targets: &[Target]) -> Result<(), Fault> {
        let runs = targets.iter().map(|&target| self.results(target)).collect::<Result<Vec<_>, _>>()?;
        let (results, again) = (&runs[0], &runs[runs.len() - 1]);

        if results.len() != expected.len() {
            return Err(format!("{} results, but the reference has {}", results.len(), expected.len()).into());
        }
        for (((name, result), (_, again)), expected) in results.iter().zip(again).zip(expected) {
            let (got, dtype) = (result.to_f64(), result.dtype());
            if got.len() != expected.len() {
                return Err(format!(
                    "{name} has {} elements, but the reference has {}",
                    got.len(),
                    expected.len()
                )
                .into());
            }
            if let Some(i) = (0..got.len()).find(|&i| !expected[i].admits(got[i], dtype)) {
                let (value, tolerance) = (expected[i].value, expected[i].tolerance(dtype));
                return Err(format!(
                    "element {i} of {name} is {}, not {value} within {tolerance:.3e}",
                    got[i]
                )
                .into());
            }
            if result.as_bytes() != again.as_bytes() {
                return Err(
                    format!("{name} changes between runs, or with the threads or the cache size").into()
                );
            }
        }
        Ok(())
    }

    /// The outputs, and then the arguments that were updated in place.
    fn results(&self, target: Target) -> Result<Vec<(&'static str, Tensor)>, Fault> {
        let (definition, skew) =
            (self.definition, if matches!(target, Target::Cpu(..)) { Skew::Byte } else { Skew::Element });
        let mut inputs = Vec::new();
        for (param, value) in definition.params.iter().zip(self.args) {
            let placed: Result<Vec<_>, Fault> =
                value.tensors().iter().map(|view| self.place(param.kind, *view, skew)).collect();
            inputs.push(placed?);
        }
        let mut args = Vec::new();
        for ((param, value), placed) in definition.params.iter().zip(self.args).zip(&inputs) {
            let mut placed = placed.iter();
            args.push(value.map(|_| {
                let placed = placed.next().expect("one for each tensor");
                if matches!(param.kind, Kind::Updated(_)) {
                    // SAFETY: the view is used by the one call below, and not after it.
                    unsafe { placed.alias().into_updated() }
                } else {
                    placed.view()
                }
            }));
        }

        let inferred = definition
            .infer(&args.iter().map(|value| value.map(|view| *view.layout())).collect::<Vec<_>>())?;
        let (placement, mut fresh) = (self.variant.placement(), Vec::new());
        for (output, layout) in definition.outputs_for(&args).zip(&inferred) {
            fresh.push(Placed::new(
                layout,
                if output.dense { placement.contiguous() } else { placement },
                skew,
            )?);
        }
        let mut outputs: Vec<&Placed> = fresh.iter().collect();
        if let Variant::InPlace(output, arg) = self.variant
            && let [input] = &inputs[arg][..]
            && inferred.get(output) == Some(&input.view().dense())
        {
            outputs[output] = input;
        }

        // SAFETY: an output overlaps nothing but an argument of the same call.
        let mut views: Vec<_> = outputs.iter().map(|placed| unsafe { placed.alias() }).collect();
        let tensors = || inputs.iter().flatten().chain(&fresh);
        let workspace_is_intact = match target {
            Target::Cpu(context, hardware) => {
                let plan = Plan::for_views(definition, &args, Some(&views), &hardware)?;
                let mut workspace = Placed::bytes(plan.workspace_size())?;
                plan.run_values(&context, &args, &mut views, workspace.as_bytes())?;
                workspace.guards_are_intact()
            }
            Target::Gpu(stream) => gpu::run(stream, definition, &args, &views, tensors())?,
            Target::Npu(stream) => npu::run(stream, definition, &args, &views).map(|()| true)?,
        };

        if !workspace_is_intact || !tensors().all(Placed::guards_are_intact) {
            return Err("memory outside the outputs and the workspace was written".into());
        }
        let updated =
            definition.params.iter().zip(&inputs).filter(|(param, _)| matches!(param.kind, Kind::Updated(_)));
        let named = definition.outputs_for(&args).map(|output| output.name).zip(outputs);
        let named =
            named.chain(updated.flat_map(|(param, all)| all.iter().map(|placed| (param.name, placed))));
        named.map(|(name, placed)| Ok((name, placed.view().to_tensor()?))).collect()
    }

    fn place(&self, kind: Kind, view: View, skew: Skew) -> Result<Placed, Fault> {
        let placement = self.variant.placement();
        let only_packed = kind.accepts().is_some_and(|accepts| accepts.dtypes == [DType::U8]);
        let packed = only_packed || (is_weight(kind) && view.dtype() == DType::U8);
        Ok(Placed::copy_of(view, if packed { placement.contiguous() } else { placement }, skew)?)
    }
}
