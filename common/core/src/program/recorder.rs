//! Planning and checking the calls of a program, one by one.

use std::collections::{HashMap, HashSet};
use std::ops::{Range, RangeInclusive};

use opwright_simd::CACHE_LINE;

use super::liveness::{self, Lifetime};
use super::slot::{self, Slot};
use super::{MAX_OUTPUTS, MAX_PARAMS, Place, Program, Source};
use crate::definition::Definition;
use crate::dtype::{DType, Device};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;
use crate::param::Kind;
use crate::plan::Plan;
use crate::tiling::Hardware;
use crate::value::Value;
use crate::view::{View, ViewMut};
use crate::{ensure, overlap};

/// Records a [`Program`]. Each operator's call has the methods `record` and `record_into`.
///
/// A call's tensors are [`Slot`]s, or constants: views of host memory, such as weights, that every run reads where
/// they are. A call that is refused leaves the recorder as it was.
pub struct Recorder<'a> {
    /// All of it but the places of the tensors.
    program: Program<'a>,
    /// The plans that may serve a call, by its operator and its tensors.
    similar_plans: HashMap<(&'static str, Vec<Layout>), Vec<usize>>,
    /// In the order of their addresses.
    allocations: Vec<Allocation>,
    free: Range<usize>,
    /// As [`Program::places`], with the index of an allocation for each slot.
    uses: Vec<Use>,
}

/// The addresses of a tensor that slots are views of.
struct Allocation {
    addresses: Range<usize>,
    /// The address of its element at index zero.
    origin: usize,
    source: Source,
    /// From the first call that uses it to the last.
    calls: Option<RangeInclusive<usize>>,
    /// The sizes of all the outputs that calls have put in it. No more than that can have contents.
    written: usize,
}

impl Allocation {
    /// Refuses to read more of a buffer than calls have written, since the rest is whatever the memory held.
    fn check_contents(&self, name: &str, slot: Slot) -> Result<()> {
        // One that repeats its elements may have only one.
        let repeats = !slot.is_empty() && overlap::with_itself(&slot);
        let read = if repeats { 1 } else { slot.bytes() };
        let has_contents = self.source != Source::Workspace || read <= self.written;
        let got = if self.written == 0 { "a new one" } else { "one that is written only in part" };
        ensure!(has_contents, Value, name, "a buffer that a call has written", got);
        Ok(())
    }
}

enum Use {
    Constant(u32),
    Slot { allocation: usize, offset: isize },
}

impl<'a> Recorder<'a> {
    /// Starts a program for a processor, such as [`Context::hardware`](crate::Context::hardware) describes.
    pub fn new(hardware: &Hardware) -> Result<Self> {
        ensure!(hardware.device() == Device::Cpu, Unsupported, "hardware", "the cpu", hardware.device());
        let program = Program {
            // Inside the region, a loop wakes only the threads that it needs.
            hardware: Hardware { min_workers: 2, ..*hardware },
            plans: Vec::new(),
            calls: Vec::new(),
            places: Vec::new(),
            constants: Vec::new(),
            inputs: Vec::new(),
            updated: Vec::new(),
            outputs: Vec::new(),
            buffer_bytes: 0,
            scratch_bytes: 0,
            workers: 1,
        };
        Ok(Self {
            program,
            similar_plans: HashMap::new(),
            allocations: Vec::new(),
            free: slot::next_addresses(),
            uses: Vec::new(),
        })
    }

    /// A tensor that each run is given to read. It is dense, or a transposition of one that is.
    pub fn input(&mut self, layout: &Layout) -> Result<Slot> {
        let slot = self.allocate("input", layout, Source::Input(self.program.inputs.len() as u32))?;
        self.program.inputs.push(*layout);
        Ok(slot)
    }

    /// As [`Recorder::input`], for a tensor that calls may also write, such as a cache.
    pub fn updated(&mut self, layout: &Layout) -> Result<Slot> {
        let slot = self.allocate("updated", layout, Source::Updated(self.program.updated.len() as u32))?;
        self.program.updated.push(*layout);
        Ok(slot)
    }

    /// A dense tensor in the workspace, for calls to fill part by part with `record_into`.
    pub fn buffer(&mut self, dtype: DType, shape: &[usize]) -> Result<Slot> {
        self.allocate("buffer", &Layout::new(dtype, shape)?, Source::Workspace)
    }

    fn allocate(&mut self, name: &str, layout: &Layout, source: Source) -> Result<Slot> {
        let device = layout.device();
        ensure!(device == Device::Cpu, Unsupported, name, "a tensor on cpu", format!("one on {device}"));
        // A slot's reach is all that a call is checked for, so it must hold nobody else's elements.
        let reach = layout.reach();
        let is_whole = reach.len() == layout.bytes() && !overlap::with_itself(layout);
        ensure!(is_whole, Shape, name, "strides with no gaps and no repeats", format!("{layout:?}"));
        // The line between two keeps an empty slice at the end of one from starting the next.
        let size = reach.len().next_multiple_of(CACHE_LINE).saturating_add(CACHE_LINE);
        ensure!(size <= self.free.len(), Memory, name, "under 2^48 bytes in a program's tensors", layout);

        let addresses = self.free.start..self.free.start + reach.len();
        let origin = addresses.start + reach.start.unsigned_abs();
        self.free.start += size;
        self.allocations.push(Allocation { addresses, origin, source, calls: None, written: 0 });
        Ok(Slot::new(origin, *layout))
    }

    /// Records a call with one value for each parameter, and returns its outputs. They are new buffers unless they are
    /// given.
    pub fn record_values(
        &mut self,
        definition: &'static Definition,
        args: &[Value<View<'a>>],
        outputs: Option<&[Slot]>,
    ) -> Result<Vec<Slot>> {
        self.record(definition, args, outputs).map_err(|error| error.in_operator(definition.name))
    }

    fn record(
        &mut self,
        definition: &'static Definition,
        args: &[Value<View<'a>>],
        given: Option<&[Slot]>,
    ) -> Result<Vec<Slot>> {
        let is_native = definition.entry_point.is_none()
            && definition.params.len() <= MAX_PARAMS
            && definition.outputs.len() <= MAX_OUTPUTS
            && !definition.params.iter().any(|param| param.kind.is_list());
        ensure!(is_native, Unsupported, "call", "one of a native operator", "one that cannot be recorded");
        let layouts: Vec<_> = args.iter().map(|value| value.map(layout_in_a_run)).collect();
        let given_layouts: Option<Vec<_>> =
            given.map(|slots| slots.iter().map(|slot| slot.on(Device::Cpu)).collect());
        let tensors = layouts.iter().flat_map(Value::tensors).chain(given_layouts.iter().flatten());
        let key = (definition.name, tensors.copied().collect());
        let serves = |&index: &usize| self.program.plans[index].args() == layouts;
        let known = self.similar_plans.get(&key).and_then(|plans| plans.iter().copied().find(serves));
        let new = match known {
            None => Some(Plan::new(definition, layouts, given_layouts.as_deref(), &self.program.hardware)?),
            Some(_) => None,
        };
        let index = known.unwrap_or(self.program.plans.len());
        let inferred = new.as_ref().unwrap_or_else(|| &self.program.plans[index]).outputs().to_vec();
        let count = given.map_or(inferred.len(), <[Slot]>::len);
        ensure!(count == inferred.len(), Type, "outputs", inferred.len(), count);

        let mut uses = Vec::new();
        let mut constants = Vec::new();
        for (param, value) in definition.params.iter().zip(args) {
            let Value::Tensor(view) = value else { continue };
            let is_written = matches!(param.kind, Kind::Updated(_));
            uses.push(match Slot::of(view) {
                Some(slot) => self.locate(param.name, slot, true, is_written)?,
                None => {
                    let expected = "a slot, as each run has tensors of its own to write";
                    ensure!(!is_written, Type, param.name, expected, "a tensor in memory");
                    constants.push(*view);
                    Use::Constant((self.program.constants.len() + constants.len() - 1) as u32)
                }
            });
        }
        let outputs: Vec<Slot> = match given {
            Some(slots) => slots.to_vec(),
            None => inferred
                .iter()
                .map(|layout| self.buffer(layout.dtype(), layout.shape()))
                .collect::<Result<_>>()?,
        };
        for (output, &slot) in definition.outputs_for(args).zip(&outputs) {
            uses.push(self.locate(output.name, slot, false, true)?);
        }
        new.as_ref().unwrap_or_else(|| &self.program.plans[index]).check_recorded(
            &args
                .iter()
                .map(|value| value.map(|view| Slot::of(view).map_or(*view, View::from)))
                .collect::<Vec<_>>(),
            &outputs.iter().map(|&slot| ViewMut::from(slot)).collect::<Vec<_>>(),
        )?;

        if let Some(plan) = new {
            self.similar_plans.entry(key).or_default().push(index);
            self.program.plans.push(plan);
        }
        for (used, output) in uses[uses.len() - outputs.len()..].iter().zip(&outputs) {
            if let &Use::Slot { allocation, .. } = used {
                let written = &mut self.allocations[allocation].written;
                *written = written.saturating_add(output.bytes());
            }
        }
        let call = self.program.calls.len();
        for used in &uses {
            if let &Use::Slot { allocation, .. } = used {
                let calls = &mut self.allocations[allocation].calls;
                *calls = Some(calls.as_ref().map_or(call, |calls| *calls.start())..=call);
            }
        }
        self.program.calls.push(index);
        self.program.constants.extend(constants);
        self.uses.extend(uses);
        Ok(outputs)
    }

    /// The index of the allocation that `slot` lies within.
    fn allocation_of(&self, name: &str, slot: Slot) -> Result<usize> {
        let reach = slot.reach();
        let low = slot.address().saturating_add_signed(reach.start);
        let high = slot.address().saturating_add_signed(reach.end);
        let index = self.allocations.partition_point(|one| one.addresses.start <= low).checked_sub(1);
        let index = index.filter(|&index| high <= self.allocations[index].addresses.end);
        index.ok_or_else(|| Error::new(ErrorKind::Value, name, "a slot of this program", "another"))
    }

    fn locate(&self, name: &str, slot: Slot, is_read: bool, is_written: bool) -> Result<Use> {
        let allocation = self.allocation_of(name, slot)?;
        let Allocation { origin, source, .. } = &self.allocations[allocation];
        if is_read {
            self.allocations[allocation].check_contents(name, slot)?;
        }
        if is_written {
            let is_input = matches!(source, Source::Input(_));
            ensure!(!is_input, Type, name, "a tensor that can be written", "an input of the program");
            let expected = "strides that keep the elements apart";
            ensure!(!overlap::with_itself(&slot), Overlap, name, expected, format!("{slot:?}"));
        }
        Ok(Use::Slot { allocation, offset: slot.address().wrapping_sub(*origin) as isize })
    }

    /// Whether [`Recorder::finish`] takes these outputs, for a caller that would go on recording if not.
    #[doc(hidden)]
    pub fn check_outputs(&self, outputs: &[Slot]) -> Result<()> {
        let mut taken = HashSet::new();
        for (index, &slot) in outputs.iter().enumerate() {
            let name = format!("outputs[{index}]");
            let allocation = self.allocation_of(&name, slot)?;
            let one = &self.allocations[allocation];
            ensure!(
                one.source == Source::Workspace,
                Value,
                name,
                "a call's result",
                "a tensor that runs are given"
            );
            ensure!(taken.insert(allocation), Value, name, "a result that is no output yet", "one that is");
            let is_whole = slot.is_dense() && slot.bytes() == one.addresses.len();
            ensure!(is_whole, Shape, name, "the whole of a result, in its order", format!("{slot:?}"));
            one.check_contents(&name, slot)?;
        }
        Ok(())
    }

    /// Ends the program. Each of its `outputs` is the whole of a call's result or of a buffer, in any shape. A run
    /// computes it straight into the caller's dense tensor.
    pub fn finish(mut self, outputs: &[Slot]) -> Result<Program<'a>> {
        self.check_outputs(outputs)?;
        for (index, &slot) in outputs.iter().enumerate() {
            let allocation = self.allocation_of("outputs", slot)?;
            self.allocations[allocation].source = Source::Output(index as u32);
            self.program.outputs.push(slot.on(Device::Cpu));
        }

        let lifetime = |one: &Allocation| match (&one.calls, one.source) {
            (Some(calls), Source::Workspace) => Lifetime { bytes: one.addresses.len(), calls: calls.clone() },
            _ => Lifetime { bytes: 0, calls: 0..=0 },
        };
        let (starts, buffer_bytes) =
            liveness::place(&self.allocations.iter().map(lifetime).collect::<Vec<_>>());
        let place = |used: &Use| match *used {
            Use::Constant(index) => Place { source: Source::Constant(index), offset: 0 },
            Use::Slot { allocation, offset } => match self.allocations[allocation].source {
                Source::Workspace => {
                    Place { source: Source::Workspace, offset: starts[allocation] as isize + offset }
                }
                source => Place { source, offset },
            },
        };

        let plans = &self.program.plans;
        let scratch_bytes =
            plans.iter().map(Plan::workspace_size).fold(self.program.check_bytes(), usize::max);
        let fits = buffer_bytes + scratch_bytes < isize::MAX as usize - CACHE_LINE;
        ensure!(fits, Memory, "workspace", "a size that fits 63 bits", "more");
        // A collective waits for other ranks, on the thread that its transport and its signals expect.
        let has_collective = plans.iter().flat_map(Plan::args).any(|value| matches!(value, Value::Handle(_)));
        let is_parallel = plans.iter().flat_map(Plan::phases).any(|phase| phase.split.workers > 1);
        Ok(Program {
            places: self.uses.iter().map(place).collect(),
            buffer_bytes,
            scratch_bytes,
            workers: if is_parallel && !has_collective { self.program.hardware.threads } else { 1 },
            ..self.program
        })
    }
}

fn layout_in_a_run(view: &View) -> Layout {
    if view.device() == Device::Program { view.on(Device::Cpu) } else { *view.layout() }
}
