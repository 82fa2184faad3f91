//! The same checks on a GPU: each poisoned buffer is copied there whole, and back again after the call.

use opwright_core::reference::Expected;
use opwright_core::{DType, Definition, Draw, ErrorKind, Layout, Plan, Result, Tensor, Value, View, ViewMut};
use opwright_device::Stream;

use super::mirrors::plan_on_mirrors;
use super::placed::{GUARD, POISON, Placed};
#[cfg(feature = "gmm")]
use super::weights::{self, Floats, Format, Packed};
use super::{Failure, Placement, Run, Target, Variant};

/// As [`samples`](super::samples), on the stream's device. Returns how many cases passed, and how many were
/// left out because they have an option, or a mix of dtypes, that the GPU's kernels lack.
pub fn samples_on_gpu(
    stream: &Stream,
    definition: &'static Definition,
    seed: u64,
) -> Result<[usize; 2], Failure> {
    thinned_samples_on_gpu(stream, definition, seed, 1)
}

/// As [`samples_on_gpu`], with only one in every `period` of the runs that have quantised weights.
#[cfg_attr(not(feature = "gmm"), allow(unused_variables))]
pub fn thinned_samples_on_gpu(
    stream: &Stream,
    definition: &'static Definition,
    seed: u64,
    period: usize,
) -> Result<[usize; 2], Failure> {
    let hardware = stream.hardware();
    let mut counts = [0; 2];
    #[cfg(feature = "gmm")]
    let mut turns = (0..period).cycle();
    for sample in DType::FLOATS.iter().flat_map(|&dtype| definition.samples(&mut Draw::new(dtype, seed))) {
        // The first argument sets a call's dtype, and every floating type must work.
        let is_float = sample[0].tensors().iter().all(|tensor| tensor.dtype().is_float());
        let may_lack =
            |name: &str| definition.params[usize::from(is_float)..].iter().any(|param| param.name == name);
        let layouts = sample.iter().map(|value| value.map(|tensor| tensor.on(hardware.device()))).collect();
        let refused = Plan::new(definition, layouts, None, &hardware)
            .is_err_and(|error| error.kind() == ErrorKind::Unsupported && may_lack(error.argument()));
        if !refused {
            let args: Vec<_> = sample.iter().map(|value| value.map(Tensor::view)).collect();
            case_on_gpu(stream, definition, &args)?;
            // On a GPU, the products of mc2 take only plain weights, and no product takes packed floats.
            #[cfg(feature = "gmm")]
            for formats in weights::rounds(definition, &args) {
                let is_quantised = formats.iter().any(|&format| format != Format::Floats);
                if is_quantised && definition.family != "mc2" && turns.next() == Some(0) {
                    packed_case_on_gpu(stream, definition, &args, &formats)?;
                }
            }
        }
        counts[usize::from(refused)] += 1;
    }
    Ok(counts)
}

/// As [`case`](super::case), on the stream's device and with plain weights only. The arguments are in host memory.
pub fn case_on_gpu(
    stream: &Stream,
    definition: &'static Definition,
    args: &[Value<View>],
) -> Result<(), Failure> {
    let expected =
        definition.reference(args).map_err(|error| Failure::new(definition, args, "", error.into()))?;
    Variant::all(definition)
        .into_iter()
        .try_for_each(|variant| check(stream, Run { definition, args, variant }, &expected, ""))
}

/// The same with each weight in one of `formats`, at an aligned address and at an odd one. Floats stay as they come.
#[cfg(feature = "gmm")]
pub fn packed_case_on_gpu(
    stream: &Stream,
    definition: &'static Definition,
    args: &[Value<View>],
    formats: &[Format],
) -> Result<(), Failure> {
    use opwright_core::{Context, Serial, Token};

    let weights = weights::describe(formats);
    let context = Context::with_token(&Serial, Token::best());
    let packed = Packed::new(definition, args, formats, Floats::Plain, &context)
        .map_err(|error| Failure::new(definition, args, &weights, error.into()))?;
    let expected = packed.expected.expect("one of the weights is packed");
    let args: &[_] = &packed.args.iter().map(|value| value.map(Tensor::view)).collect::<Vec<_>>();
    [Placement::Dense, Placement::Padded]
        .map(Variant::Placed)
        .into_iter()
        .try_for_each(|variant| check(stream, Run { definition, args, variant }, &expected, &weights))
}

fn check(stream: &Stream, run: Run, expected: &[Vec<Expected>], weights: &str) -> Result<(), Failure> {
    // A second run shows whether the bits are the same each time.
    let runs = if matches!(run.variant, Variant::Placed(Placement::Dense)) { 2 } else { 1 };
    run.check(expected, &[Target::Gpu(stream); 2][..runs]).map_err(|fault| {
        let conditions = format!(" on {}, {:?}{weights}", stream.card().name, run.variant);
        Failure::new(run.definition, run.args, &conditions, fault)
    })
}

/// Runs a call whose views lie in `buffers`. Returns whether the bytes around the workspace survived.
pub(super) fn run<'a>(
    stream: &Stream,
    definition: &'static Definition,
    args: &[Value<View>],
    outputs: &[ViewMut],
    buffers: impl Iterator<Item = &'a Placed>,
) -> Result<bool> {
    let mirror = |placed: &Placed| {
        // SAFETY: no call is running, so nothing writes the buffer.
        let bytes = unsafe { &*placed.buffer() };
        Ok((placed.buffer(), stream.upload(View::new(bytes, &[bytes.len()])?)?))
    };
    let mirrors = buffers.map(mirror).collect::<Result<Vec<_>>>()?;
    let address = |view: &View| {
        let offset = |host: *mut [u8]| {
            view.as_ptr().addr().checked_sub(host.addr()).filter(|&offset| offset < host.len())
        };
        let found = mirrors
            .iter()
            .find_map(|(host, mirror)| Some(mirror.view().as_ptr().wrapping_add(offset(*host)?)));
        Ok(found.expect("each view is in a buffer").cast_mut())
    };
    // SAFETY: each mirror has the size of its buffer, and only this call uses it.
    let (plan, args, mut outputs) =
        unsafe { plan_on_mirrors(definition, args, outputs, &stream.hardware(), address) }?;
    let inner = GUARD + 1..GUARD + 1 + plan.workspace_size();
    let mut workspace = stream.allocate(&Layout::new(DType::U8, &[inner.end + GUARD])?)?;
    // SAFETY: all the memory outlives the synchronisation, and each copy is of a whole buffer.
    unsafe {
        stream.fill(workspace.view_mut().as_mut_ptr(), POISON, workspace.len())?;
        let queued = plan.enqueue(stream, &args, &mut outputs, workspace.view_mut().slice(0, inner.clone())?);
        let copied = mirrors
            .iter()
            .try_for_each(|(host, mirror)| stream.transfer(host.cast(), mirror.view().as_ptr(), host.len()));
        queued.and(copied).and(stream.synchronize())?;
    }
    let is_poison = |range| {
        Ok(stream.download(workspace.view().slice(0, range)?)?.as_bytes().iter().all(|&byte| byte == POISON))
    };
    Ok(is_poison(0..inner.start)? && is_poison(inner.end..workspace.len())?)
}
