//! The same checks on an NPU. Each tensor gets an allocation that ends where it does.

use std::collections::btree_map::{BTreeMap, Entry};

use opwright_core::npu::{Queue, Support};
use opwright_core::{DType, Definition, Draw, ErrorKind, Layout, Plan, Result, Tensor, Value, View, ViewMut};
use opwright_device::ascend::Stream;

use super::mirrors::plan_on_mirrors;
use super::placed::POISON;
use super::{Failure, Run, Target, Variant};

/// As [`samples`](super::samples), on the stream's device. Returns how many cases passed, and how many
/// were left out because the SoC, or the build of its kernels, lacks their dtype or one of their options.
pub fn samples_on_npu(
    stream: &Stream,
    definition: &'static Definition,
    seed: u64,
) -> Result<[usize; 2], Failure> {
    let mut counts = [0; 2];
    for sample in DType::FLOATS.iter().flat_map(|&dtype| definition.samples(&mut Draw::new(dtype, seed))) {
        let layouts = sample.iter().map(|value| value.map(|tensor| tensor.on(stream.npu().device))).collect();
        let planned = Plan::new(definition, layouts, None, &stream.hardware());
        let refused = match planned {
            _ if definition.ascend_support() != Support::Kernels => false,
            Ok(plan) => {
                plan.launches().iter().filter_map(|launch| launch.key).any(|key| !stream.card().has_key(key))
            }
            Err(error) => error.kind() == ErrorKind::Unsupported,
        };
        if !refused {
            case_on_npu(
                stream,
                definition,
                &sample.iter().map(|value| value.map(Tensor::view)).collect::<Vec<_>>(),
            )?;
        }
        counts[usize::from(refused)] += 1;
    }
    Ok(counts)
}

/// As [`case`](super::case), on the stream's device. The arguments are in host memory.
/// Each run is repeated on at most three cores of each kind, and must give the same bits.
pub fn case_on_npu(
    stream: &Stream,
    definition: &'static Definition,
    args: &[Value<View>],
) -> Result<(), Failure> {
    let fail = |error: opwright_core::Error| Failure::new(definition, args, "", error.into());
    let (expected, mut few) = (definition.reference(args).map_err(fail)?, stream.npu());
    (few.cube_cores, few.vector_cores) = (few.cube_cores.min(3), few.vector_cores.min(3));
    let narrow = Stream::on(stream.card()).map_err(fail)?.planning_for(few);
    Variant::all(definition).into_iter().try_for_each(|variant| {
        let checked =
            Run { definition, args, variant }.check(&expected, &[Target::Npu(stream), Target::Npu(&narrow)]);
        checked.map_err(|fault| {
            Failure::new(definition, args, &format!(" on {}, {variant:?}", stream.card().name), fault)
        })
    })
}

/// Runs a call whose views are of placed tensors, and copies all that those reach, gaps included, both ways.
pub(super) fn run(
    stream: &Stream,
    definition: &'static Definition,
    args: &[Value<View>],
    outputs: &[ViewMut],
) -> Result<()> {
    let (card, device, mut mirrors) = (stream.card(), stream.npu().device, BTreeMap::new());
    let address = |view: &View| {
        let (reach, lowest) = (view.reach(), view.as_ptr().wrapping_offset(view.reach().start).cast_mut());
        if let Entry::Vacant(entry) = mirrors.entry(lowest) {
            // SAFETY: a placed tensor's buffer has all these bytes, and no call is running.
            entry.insert((
                card.copy_of(unsafe { std::slice::from_raw_parts(lowest, reach.len()) })?,
                reach.len(),
            ));
        }
        Ok(mirrors[&lowest].0.as_ptr().wrapping_offset(-reach.start))
    };
    // SAFETY: each mirror has its view's reach, and only this call uses it.
    let (plan, args, mut outputs) =
        unsafe { plan_on_mirrors(definition, args, outputs, &stream.hardware(), address) }?;
    let workspace = card.copy_of(&vec![POISON; plan.workspace_size()])?;
    // SAFETY: all the memory outlives the synchronisation, and the host's buffers are cells that nothing else is using.
    unsafe {
        let bytes = ViewMut::from_raw(
            workspace.as_ptr(),
            Layout::new(DType::U8, &[plan.workspace_size()])?.on(device),
        )?;
        plan.enqueue_on_npu(stream, &args, &mut outputs, bytes).and(stream.synchronize())?;
        mirrors
            .iter()
            .try_for_each(|(&host, (mirror, len))| mirror.read(std::slice::from_raw_parts_mut(host, *len)))
    }
}
