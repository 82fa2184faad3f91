//! The steps of a lowering: native operators, their kernels, and passes that convert between conventions.

use std::any::Any;
use std::slice;

use opwright_core::{
    Arena, Context, DType, Definition, Hardware, Layout, Param, Phase, Plan, Region, Result, Split, Tiling,
    Value, ViewMut, Work, WorkspaceLayout, ensure,
};

use super::{List, Operand, Row};

/// The most parameters, and the most outputs, of a native operator that is a step. Running keeps them on the stack.
const MOST_PARAMS: usize = 32;
const MOST_OUTPUTS: usize = 8;

/// The tiling of a lowering.
#[derive(Default)]
pub(crate) struct Program {
    tilings: Vec<Box<dyn Tiling>>,
    scratch: Vec<Region<u8>>,
    layout: WorkspaceLayout,
    /// The steps take turns with these bytes, which come before all scratch tensors.
    shared: usize,
}

impl Program {
    fn regions(&self) -> ([Region<u8>; 2], usize) {
        let mut whole = WorkspaceLayout::default();
        ([self.shared, self.layout.size()].map(|bytes| whole.reserve(&[bytes])), whole.size())
    }

    pub(crate) fn start<'a>(&'a self, context: &'a Context<'a>, mut workspace: Arena<'a>) -> Steps<'a> {
        let [shared, scratch] = self.regions().0.map(|region| workspace.take(region));
        let (tilings, regions) = (self.tilings.iter(), self.scratch.iter());
        Steps(Mode::Running { context, tilings, regions, shared, scratch: Arena::new(scratch) })
    }
}

impl Tiling for Program {
    fn workspace(&self) -> usize {
        self.regions().1
    }

    fn phases(&self) -> Vec<Phase> {
        self.tilings.iter().flat_map(|tiling| tiling.phases()).collect()
    }
}

/// A native operator.
struct Nested(Plan);

impl Tiling for Nested {
    fn workspace(&self) -> usize {
        self.0.workspace_size()
    }

    fn phases(&self) -> Vec<Phase> {
        self.0.phases()
    }
}

/// A loop of this crate's own.
struct Pass(&'static str, Split);

impl Tiling for Pass {
    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new(self.0, "rows", self.1)]
    }
}

/// Plans steps or runs them. A step lists what it writes, and reads of that only what the
/// same task writes.
pub(crate) struct Steps<'a>(Mode<'a>);

enum Mode<'a> {
    Planning(Hardware, Program),
    Running {
        context: &'a Context<'a>,
        tilings: slice::Iter<'a, Box<dyn Tiling>>,
        regions: slice::Iter<'a, Region<u8>>,
        shared: &'a mut [u8],
        scratch: Arena<'a>,
    },
}

const SAME_STEPS: &str = "a lowering names the steps that it was planned with";

impl<'a> Steps<'a> {
    pub(crate) fn planning(hardware: &Hardware) -> Self {
        Self(Mode::Planning(*hardware, Program::default()))
    }

    pub(crate) fn into_program(self) -> Program {
        if let Mode::Planning(_, program) = self.0 { program } else { Program::default() }
    }

    pub(crate) fn is_running(&self) -> bool {
        matches!(self.0, Mode::Running { .. })
    }

    /// A dense tensor with arbitrary contents, which lasts to the end of the call.
    pub(crate) fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<Operand<'a>> {
        let layout = Layout::new(dtype, shape).map_err(|error| error.of_argument("workspace"))?;
        match &mut self.0 {
            Mode::Planning(_, program) => program.scratch.push(program.layout.reserve(&[layout.bytes()])),
            Mode::Running { regions, scratch, .. } => {
                let view = ViewMut::from_bytes(scratch.take(*regions.next().expect(SAME_STEPS)), layout)?;
                // SAFETY: the memory is this call's own, and is written only by the steps that list it.
                return Ok(Operand::running(unsafe { view.into_updated() }));
            }
        }
        Ok(Operand::planned(layout))
    }

    /// A kernel, with the tiling that `tile` makes for it.
    pub(crate) fn kernel<T: Tiling, const N: usize>(
        &mut self,
        outputs: [Operand; N],
        tile: impl FnOnce(&Hardware) -> Result<T>,
        run: impl FnOnce(&T, &mut [ViewMut; N], &Context, Arena) -> Result<()>,
    ) -> Result<()> {
        match &mut self.0 {
            Mode::Planning(hardware, program) => {
                let tiling = tile(hardware)?;
                program.shared = program.shared.max(tiling.workspace());
                program.tilings.push(Box::new(tiling));
                Ok(())
            }
            Mode::Running { context, tilings, shared, .. } => {
                let tiling: &dyn Any = &**tilings.next().expect(SAME_STEPS);
                run(
                    tiling.downcast_ref().expect(SAME_STEPS),
                    &mut outputs.map(writable),
                    context,
                    Arena::new(shared),
                )
            }
        }
    }

    /// A native operator, given [`args!`]. Parameters that are not among them have their defaults.
    pub(crate) fn call(
        &mut self,
        definition: &'static Definition,
        args: &[(&str, Value<Operand>)],
        outputs: &[Operand],
    ) -> Result<()> {
        let given = |param: &Param| {
            let value = args.iter().find(|(name, _)| *name == param.name).map(|(_, value)| value);
            value.filter(|value| !matches!(value, Value::Absent))
        };
        let tile = |hardware: &Hardware| {
            for (name, _) in args {
                assert!(
                    definition.params.iter().any(|param| param.name == *name),
                    "{definition:?} has no {name}"
                );
            }
            let layout = |param: &Param| {
                given(param).map_or_else(|| param.default_value(), |value| Ok(value.map(|operand| **operand)))
            };
            let layouts = definition.params.iter().map(layout).collect::<Result<_>>()?;
            let outputs: Vec<Layout> = outputs.iter().map(|output| **output).collect();
            Plan::new(definition, layouts, Some(&outputs), hardware).map(Nested)
        };
        self.kernel([], tile, |Nested(plan), [], context, mut workspace| {
            let mut views = [const { Value::Absent }; MOST_PARAMS];
            for ((view, param), planned) in views.iter_mut().zip(definition.params).zip(plan.args()) {
                *view = match given(param) {
                    Some(value) => value.map(|operand| *operand.view()),
                    None => planned.map(|_| unreachable!("a default is no tensor")),
                };
            }
            let unused = || ViewMut::new::<u8>(&mut [], &[0]).expect("no elements fit any slice");
            let mut written: [_; MOST_OUTPUTS] =
                std::array::from_fn(|index| outputs.get(index).copied().map_or_else(unused, writable));
            let bytes = workspace.take(WorkspaceLayout::default().reserve(&[plan.workspace_size()]));
            plan.run_values(context, &views[..plan.args().len()], &mut written[..outputs.len()], bytes)
        })
    }

    /// Light work on one thread, such as checking and renumbering indices.
    pub(crate) fn serial<const N: usize>(
        &mut self,
        name: &'static str,
        outputs: [Operand; N],
        work: impl FnOnce(&mut [ViewMut; N]) -> Result<()>,
    ) -> Result<()> {
        self.kernel(outputs, |_| Ok(Pass(name, Split::each(1, 1))), |_, outputs, _, _| work(outputs))
    }

    /// Calls `write` with the number of each row of `outputs`, which have equally many, and with those rows.
    pub(crate) fn rows<const N: usize>(
        &mut self,
        name: &'static str,
        outputs: [Operand; N],
        write: &(dyn Fn(usize, [Row; N]) + Sync),
    ) -> Result<()> {
        let work = Work::bytes(outputs[0].len().saturating_mul(8));
        // Empty tensors may have any number of rows.
        let count = if outputs.iter().all(|output| output.is_empty()) { 0 } else { outputs[0].rows() };
        let tile = |hardware: &Hardware| Ok(Pass(name, Split::even(count, work, hardware)));
        self.kernel(outputs, tile, |&Pass(_, split), written, context, _| {
            context.for_rows(split, written.each_mut(), |rows, claimed| {
                for row in rows {
                    write(
                        row,
                        std::array::from_fn(|i| {
                            Row::new(context.token(), &claimed[i], outputs[i].dtype(), row)
                        }),
                    );
                }
            });
            Ok(())
        })
    }

    /// Copies `from` into `to`, which has its shape, as [`Row::convert`] does.
    pub(crate) fn convert(&mut self, from: Operand, to: Operand) -> Result<()> {
        self.rows("convert", [to], &|row, [to]| to.convert(from.row(row)))
    }

    /// The tensor, or a copy of it in `dtype`.
    pub(crate) fn in_dtype(&mut self, tensor: Operand<'a>, dtype: DType) -> Result<Operand<'a>> {
        if tensor.dtype() == dtype {
            return Ok(tensor);
        }
        let copy = self.scratch(dtype, tensor.shape())?;
        self.convert(tensor, copy).map(|()| copy)
    }

    /// Copies between any strides.
    pub(crate) fn copy(&mut self, from: Operand, to: Operand) -> Result<()> {
        self.serial("copy a strided tensor", [to], |[to]| to.copy_from(*from.view()))
    }

    /// The tensor under another shape, with dense rows: a copy, if strides cannot express that.
    pub(crate) fn reshaped(&mut self, tensor: Operand<'a>, shape: &[usize]) -> Result<Operand<'a>> {
        if let Some(reshaped) = tensor.reshape(shape).ok().filter(|reshaped| reshaped.has_dense_rows()) {
            return Ok(reshaped);
        }
        let copy = self.scratch(tensor.dtype(), tensor.shape())?;
        self.copy(tensor, copy)?;
        copy.reshape(shape)
    }

    /// Returns what was written to `reshaped`, if [`Steps::reshaped`] had to make it a copy of `tensor`.
    pub(crate) fn write_back_reshaped(&mut self, reshaped: Operand, tensor: Operand) -> Result<()> {
        if tensor.reshape(reshaped.shape()).is_ok_and(|view| view.has_dense_rows()) {
            return Ok(());
        }
        self.copy(reshaped.reshape(tensor.shape())?, tensor)
    }

    /// The list, which must not be empty and has one dtype, with copies for members whose rows are not dense.
    pub(crate) fn densify(&mut self, name: &str, list: List<'a>) -> Result<List<'a>> {
        ensure!(list.len() > 0, Shape, name, "at least one tensor", "an empty list");
        let (dtype, len) = (list.get(0).dtype(), list.strided_len(list.len()));
        for member in list.iter() {
            ensure!(member.dtype() == dtype, Type, name, format!("{dtype}, like its first member"), member);
        }
        if len == 0 {
            return Ok(list);
        }
        let mut dense = list;
        dense.copies = Some(self.scratch(dtype, &[len])?);
        let mut strided = (0..list.len()).filter(|&index| !list.get(index).has_dense_rows());
        strided.try_for_each(|index| self.copy(list.get(index), dense.get(index))).map(|()| dense)
    }

    /// Returns the copies of a list of outputs from [`Steps::densify`].
    pub(crate) fn write_back(&mut self, list: List) -> Result<()> {
        let mut strided = (0..list.len()).filter(|&index| !list.original(index).has_dense_rows());
        strided.try_for_each(|index| self.copy(list.get(index), list.original(index)))
    }
}

/// Panics unless it is an output or scratch memory.
fn writable(operand: Operand) -> ViewMut {
    // SAFETY: the plan has checked that it overlaps no other argument, and steps run one after another.
    unsafe { operand.view().updated() }
}
