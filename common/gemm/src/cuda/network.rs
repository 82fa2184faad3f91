//! A feed-forward network, or a stack of them for experts: layers up and down, with the hidden rows in the workspace.

use opwright_core::gpu::{Gpu, Grid, Launcher};
use opwright_core::{DType, Layout, Phase, Region, Result, View, ViewMut, WorkspaceLayout, kernel};

use super::params::{ELEMENT_THREADS, GateParams};
use super::{Grouping, Layer, LayerProblem, NamedWeight, Operands, Routing, activation_code};
use crate::UpWeights;

/// The options of a clamped gate, as the operators have them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "as in `gated_ffn`")]
pub struct GateOptions {
    pub limit: Option<f64>,
    pub up_offset: Option<f64>,
    pub alpha: Option<f64>,
}

/// One network to plan.
#[derive(Clone, Copy, Debug)]
pub struct NetworkProblem {
    /// The bound on the rows that are multiplied.
    pub rows: usize,
    /// Whose weights each row takes.
    pub grouping: Grouping,
    /// These are for rows of x's dtype.
    pub up: UpWeights<NamedWeight>,
    /// Likewise.
    pub down: NamedWeight,
    /// The type of the bias up, if there is one.
    pub up_bias: Option<DType>,
    /// Likewise.
    pub down_bias: Option<DType>,
    /// Of a gated network.
    pub gate: GateOptions,
    /// That of x, or `f32`.
    pub out: DType,
}

/// The tensors of one network.
#[derive(Clone, Copy)]
pub struct NetworkOperands<'a> {
    /// The rows, the groups, the activation, the weights up, and the bias of all their columns.
    pub first: Operands<'a>,
    /// The weight that projects down.
    pub down: View<'a>,
    /// Its bias.
    pub down_bias: Option<View<'a>>,
}

type Buffer = (Region<u8>, Layout);

/// The plan of one network.
pub struct Network {
    problem: NetworkProblem,
    first: Layer,
    /// Unless the first layer's epilogue gives the hidden rows.
    gating: Option<Gating>,
    hidden: Buffer,
    down: Layer,
}

/// A gate that has a launch of its own.
struct Gating {
    /// Of the gate and the up projection, in `f32`.
    sums: Buffer,
    /// The layer of a separate up weight.
    up: Option<Layer>,
    grid: Grid,
}

impl Network {
    /// Plans the layers, and reserves what they need.
    pub fn new(problem: NetworkProblem, gpu: &Gpu, workspace: &mut WorkspaceLayout) -> Result<Self> {
        let NetworkProblem { rows, grouping, up, down, up_bias, .. } = problem;
        let width = down.shape.inner;
        let mut reserve = |dtype, width| {
            Layout::new(dtype, &[rows, width]).map(|layout| (workspace.reserve(&[layout.bytes()]), layout))
        };
        // A block format rounds the hidden rows itself, so they reach it unrounded.
        let hidden_dtype = if down.shape.blocks().is_some() { DType::F32 } else { down.shape.dtype };
        let hidden = reserve(hidden_dtype, width)?;

        let second = if let UpWeights::Separate { up, .. } = up { Some(up) } else { None };
        let is_plain_gate = up_bias.is_none() && problem.gate == GateOptions::default();
        let is_fused = match up {
            UpWeights::Ungated(_) => true,
            UpWeights::Interleaved(_) => false,
            _ => is_plain_gate && up.first().can_gate(second.as_ref()),
        };
        let sums = (!is_fused).then(|| reserve(DType::F32, width.saturating_mul(2))).transpose()?;

        // The layers take turns with the rest of the workspace.
        let start = *workspace;
        let mut plan = |layer| {
            let mut own = start;
            let layer = Layer::new(LayerProblem { grouping, ..layer }, gpu, &mut own);
            *workspace = workspace.max(own);
            layer
        };
        let summing =
            |weight| LayerProblem { bias: up_bias, out: DType::F32, ..LayerProblem::new(rows, weight) };
        let first = plan(match is_fused {
            true => LayerProblem {
                activates: true,
                out: hidden_dtype,
                gated: !matches!(up, UpWeights::Ungated(_)),
                up: second,
                ..summing(up.first())
            },
            false => summing(up.first()),
        });
        let gating = sums.map(|sums| Gating {
            sums,
            up: second.map(|up| plan(summing(up))),
            grid: Grid::covering(hidden.1.len(), ELEMENT_THREADS),
        });
        let down = NamedWeight { shape: down.shape.times(hidden_dtype), ..down };
        let down =
            plan(LayerProblem { bias: problem.down_bias, out: problem.out, ..LayerProblem::new(rows, down) });
        Ok(Self { problem, first, gating, hidden, down })
    }

    /// Its launches. `name` is that of the first layer.
    pub fn phases(&self, name: &'static str) -> Vec<Phase> {
        let mut phases = self.first.phases(name);
        if let Some(Gating { up, grid, .. }) = &self.gating {
            phases.extend(up.iter().flat_map(|up| up.phases("project up")));
            phases.push(grid.phase("gate the sums", "elements"));
        }
        [phases, self.down.phases("project down")].concat()
    }

    /// Queues the network. Panics unless the tensors are as planned.
    pub fn run(&self, launcher: &Launcher, operands: &NetworkOperands, out: &ViewMut) -> Result<()> {
        assert!(operands.first.x.rows() == self.problem.rows);
        // SAFETY: each row is its own.
        unsafe { self.run_routed(launcher, operands, Routing::default(), out) }
    }

    /// As [`Network::run`], where the layers up gather rows and the layer down scatters them.
    ///
    /// # Safety
    /// As for [`Product::run_routed`](super::Product::run_routed).
    pub unsafe fn run_routed(
        &self,
        launcher: &Launcher,
        operands: &NetworkOperands,
        routing: Routing,
        out: &ViewMut,
    ) -> Result<()> {
        let hidden = launcher.tensor(self.hidden.0, self.hidden.1);
        let gathering = Routing { scatters: false, ..routing };
        let down = Operands {
            bias: operands.down_bias,
            groups: operands.first.groups,
            ..Operands::new(hidden.view(), operands.down)
        };
        // SAFETY: the caller answers for the slots, and the hidden rows are in the order of the layers' own.
        unsafe {
            match &self.gating {
                None => self.first.run_routed(launcher, &operands.first, gathering, &hidden),
                Some(gating) => self.gate_apart(launcher, gating, operands, gathering, &hidden),
            }?;
            self.down.run_routed(launcher, &down, Routing { gathers: None, ..routing }, out)
        }
    }

    /// Sums the gate and the up projection in `f32`, and then makes the hidden rows of them.
    ///
    /// # Safety
    /// As for [`Network::run_routed`].
    unsafe fn gate_apart(
        &self,
        launcher: &Launcher,
        gating: &Gating,
        operands: &NetworkOperands,
        routing: Routing,
        hidden: &ViewMut,
    ) -> Result<()> {
        let mut sums = launcher.tensor(gating.sums.0, gating.sums.1);
        let width = hidden.width();
        let columns = self.problem.up.first().shape.columns;
        let layers = [Some((&self.first, operands.first.weight)), gating.up.as_ref().zip(operands.first.up)];
        for (index, (layer, weight)) in layers.into_iter().flatten().enumerate() {
            let own = index * columns..(index + 1) * columns;
            let bias =
                operands.first.bias.map(|bias| bias.slice(bias.rank() - 1, own.clone())).transpose()?;
            let summing = Operands { weight, up: None, bias, activation: None, ..operands.first };
            // SAFETY: the caller's promise.
            unsafe { layer.run_routed(launcher, &summing, routing, &sums.reborrow().slice(1, own)?) }?;
        }

        let is_interleaved = matches!(self.problem.up, UpWeights::Interleaved(_));
        let GateOptions { limit, up_offset, alpha } = self.problem.gate;
        let params = GateParams {
            sums: (&sums).into(),
            out: hidden.into(),
            rows: hidden.rows() as u64,
            columns: width as u64,
            pitch: if is_interleaved { 2 } else { 1 },
            up_distance: if is_interleaved { 1 } else { width as u64 },
            activation: activation_code(operands.first.activation),
            limit: limit.unwrap_or(f64::INFINITY) as f32,
            // Adding -0 keeps even a zero's sign.
            up_offset: up_offset.unwrap_or(-0.0) as f32,
            alpha: alpha.unwrap_or(1.0) as f32,
            over_alpha: alpha.unwrap_or(1.0).recip() as f32,
        };
        // SAFETY: both are in the workspace, and there are two sums for each hidden element.
        unsafe { launcher.launch(kernel!(gate_sums), hidden.dtype(), gating.grid, &params) }
    }
}
