//! The engine on a GPU. Dense products go to the vendor's library where there is one; grouped, gathered
//! and fused ones run on `product.cu`, and those with a quantised weight on `quantised.cu`.

mod layer;
mod lookup;
mod network;
#[forbid(unsafe_code)]
mod packed;
mod params;
mod quantised;
#[forbid(unsafe_code)]
mod tiling;

use opwright_core::gpu::{Launcher, Rows, whole_vectors};
use opwright_core::{DType, Layout, Result, View, ViewMut, kernel};

pub use self::layer::{Layer, LayerProblem};
pub use self::lookup::Lookup;
pub use self::network::{GateOptions, Network, NetworkOperands, NetworkProblem};
pub use self::packed::NamedWeight;
use self::params::{BY_ENDS, BY_ROW, Epilogue, FinishParams, ONE_GROUP, ProductParams};
use self::tiling::Library;
pub use self::tiling::{Grouping, Problem, Product};
use crate::Activation;

/// The tensors of one product.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    /// `[..., K]`.
    pub x: View<'a>,
    /// `[N, K]` or `[E, N, K]`.
    pub weight: View<'a>,
    /// The up projection of a [`Network`]'s gate, if that is a weight of its own.
    pub up: Option<View<'a>>,
    /// `[N]` or `[E, N]`.
    pub bias: Option<View<'a>>,
    /// Applied after the bias.
    pub activation: Option<Activation>,
    /// The ends `[E]`, or each row's group `[T, k]`, as the [`Grouping`] says.
    pub groups: Option<View<'a>>,
}

/// How the rows of a mixture of experts are found. Each is a *slot*: one of a token's choices.
#[derive(Clone, Copy, Default)]
pub struct Routing {
    /// The device address of the `i32` slot of each row, or 0 if rows are in the order of the slots.
    pub slots: u64,
    /// If set, `x` has a row for each token, which has this many slots.
    pub gathers: Option<usize>,
    /// Whether `out` is in the order of the slots.
    pub scatters: bool,
}

impl<'a> Operands<'a> {
    /// A product with nothing more.
    pub fn new(x: View<'a>, weight: View<'a>) -> Self {
        Self { x, weight, up: None, bias: None, activation: None, groups: None }
    }
}

static BAD_END: [&str; 2] = ["ends", "cumulative row counts"];

impl Problem {
    /// Panics unless the tensors beside the weight are as planned. Returns the kernels' code for the grouping.
    fn check(&self, Operands { x, bias, groups, .. }: &Operands, out: &ViewMut) -> u32 {
        let shape = self.weight;
        assert!(x.dtype() == shape.dtype && x.width() == shape.inner && x.has_dense_rows());
        assert!([out.rows(), out.width()] == [self.rows, self.columns()] && out.has_dense_rows());
        assert!(bias.is_none_or(|bias| [bias.rows(), bias.width()] == [shape.groups, self.columns()]));
        let (grouping, entries) = match self.grouping {
            Grouping::One => (ONE_GROUP, 0),
            Grouping::Ends => (BY_ENDS, shape.groups),
            Grouping::EachRow => (BY_ROW, self.rows),
        };
        assert!(groups.map_or(0, |groups| groups.len()) == entries);
        grouping
    }

    fn epilogue(&self, Operands { bias, activation, .. }: &Operands, out: &ViewMut) -> Epilogue {
        Epilogue {
            out: out.into(),
            bias: bias.into(),
            columns: self.columns() as i64,
            activation: activation_code(*activation),
            gated: self.gated,
            whole: whole_vectors(DType::F32, self.columns(), &[out.into(), bias.into()]),
        }
    }
}

fn activation_code(activation: Option<Activation>) -> u32 {
    activation.map_or(0, |activation| activation as u32 + 1)
}

impl Product {
    /// Queues the product. `out` has x's dtype or `f32`. Panics unless the tensors are as planned.
    pub fn run(&self, launcher: &Launcher, operands: &Operands, out: &ViewMut) -> Result<()> {
        assert!(operands.x.rows() == self.problem.rows);
        // SAFETY: each row is its own.
        unsafe { self.run_routed(launcher, operands, Routing::default(), out) }
    }

    /// As [`Product::run`], with rows that are gathered or scattered.
    ///
    /// # Safety
    /// When the kernel runs, the slots of all rows within the groups must be rows of `out` that differ,
    /// and must lead to rows of `x`.
    pub unsafe fn run_routed(
        &self,
        launcher: &Launcher,
        operands: &Operands,
        routing: Routing,
        out: &ViewMut,
    ) -> Result<()> {
        let (Operands { x, weight, groups, .. }, problem) = (operands, &self.problem);
        let (shape, dtype) = (problem.weight, x.dtype());
        assert!(weight.shape() == shape.plain()?.shape() && weight.dtype() == shape.dtype);
        assert!([dtype, DType::F32].contains(&out.dtype()) && operands.up.is_none());
        let grouping = problem.check(operands, out);

        let epilogue = || problem.epilogue(operands, out);
        if let Some(library) = &self.library
            && self.try_library(library, launcher, operands, out, epilogue())?
        {
            return Ok(());
        }
        let mut weight_strides = [0; 3];
        weight_strides
            .iter_mut()
            .rev()
            .zip(weight.strides().iter().rev())
            .for_each(|(to, &from)| *to = from as i64);
        let params = ProductParams {
            x: x.into(),
            groups: groups.into(),
            epilogue: epilogue(),
            bad_end: launcher.report(&BAD_END),
            weight: Rows::from(weight).data,
            weight_strides,
            slots: routing.slots,
            slots_of_token: routing.gathers.unwrap_or(0) as u64,
            choices: groups.map_or(0, |groups| groups.width()) as u64,
            rows: problem.rows as i64,
            inner: shape.inner as i64,
            group_count: shape.groups as i64,
            column_tiles: self.column_tiles as u32,
            grouping,
            scatters: routing.scatters,
            whole: weight.has_dense_rows() && whole_vectors(dtype, shape.inner, &[x.into(), weight.into()]),
        };
        // SAFETY: the shapes are checked above, the kernel checks the groups, and the caller answers for the slots.
        unsafe { launcher.launch(kernel!(product), dtype, self.grid, &params) }
    }

    /// Returns false if the library cannot take these strides or addresses.
    fn try_library(
        &self,
        library: &Library,
        launcher: &Launcher,
        operands: &Operands,
        out: &ViewMut,
        epilogue: Epilogue,
    ) -> Result<bool> {
        let (rows, weight) = (self.problem.rows, operands.weight);
        let is_matrix = |view: &View| view.strides()[0] >= view.width() as isize && view.strides()[1] == 1;
        let Some(x) = operands.x.reshape(&[rows, weight.width()]).ok().filter(is_matrix) else {
            return Ok(false);
        };
        if !is_matrix(&weight) && !is_matrix(&weight.transpose(0, 1)?) {
            return Ok(false);
        }
        let scratch = launcher.tensor(library.scratch, Layout::new(DType::U8, &[tiling::LIBRARY_SCRATCH])?);
        let Some((sums, grid)) = library.finish else {
            let Some(flat) = out.view().reshape(&[rows, out.width()]).ok().filter(is_matrix) else {
                return Ok(false);
            };
            // SAFETY: it is `out` under another shape, and all are memory of the call.
            return unsafe {
                let out = ViewMut::from_raw(out.as_mut_ptr(), *flat.layout())?;
                launcher.queue().matmul([&x, &weight], operands.bias.as_ref(), &out, &scratch)
            };
        };
        let sums = launcher.tensor(sums, Layout::new(DType::F32, &[rows, weight.rows()])?);
        let params = FinishParams { sums: (&sums).into(), epilogue, rows: rows as u64 };
        // SAFETY: all are memory of the call, and there are sums for each element of `out`.
        unsafe {
            let summed = launcher.queue().matmul([&x, &weight], None, &sums, &scratch)?;
            if summed {
                launcher.launch(kernel!(finish), x.dtype(), grid, &params)?;
            }
            Ok(summed)
        }
    }
}
