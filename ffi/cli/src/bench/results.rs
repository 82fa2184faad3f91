//! Times as rates, and rates as shares of the ceilings.

use std::fmt;

use opwright::cuda::Stream;
use opwright::{Context, DType};
use serde::Serialize;

use super::Args;
use super::ceiling::Ceilings;
use super::probe::Coverage;
use super::timing::Timing;
use super::workload::Workload;
use crate::commands::info::processor;
use crate::report::{Report, table};

/// A run is steady if no ceiling moved by more than this factor.
const STEADY: f64 = 1.15;

#[derive(Serialize)]
pub struct Results {
    processor: String,
    isa: &'static str,
    threads: usize,
    packed: bool,
    cold: bool,
    ceilings_before: Ceilings,
    ceilings_after: Ceilings,
    steady: bool,
    rows: Vec<Row>,
    /// Workloads that this build has no kernel for, on this device.
    skipped: Vec<String>,
}

#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    workload: Workload,
    #[serde(skip)]
    dtype: DType,
    checked: Coverage,
    calls: usize,
    median_seconds: f64,
    fastest_seconds: f64,
    flops: f64,
    bytes: f64,
    gflops: f64,
    gbps: f64,
    /// The ceiling that the call is nearer to, `arithmetic` or `memory`.
    bound: &'static str,
    share: f64,
}

impl Row {
    pub fn new(workload: Workload, Timing { times, cost, dtype, coverage }: Timing) -> Self {
        let median = times[times.len() / 2];
        Self {
            workload,
            dtype,
            checked: coverage,
            calls: times.len(),
            median_seconds: median,
            fastest_seconds: times[0],
            flops: cost.flops,
            bytes: cost.bytes,
            gflops: cost.flops / median / 1e9,
            gbps: cost.bytes / median / 1e9,
            bound: "",
            share: 0.0,
        }
    }
}

impl Results {
    pub fn new(
        context: &Context,
        gpu: Option<&Stream>,
        args: &Args,
        [before, after]: [Ceilings; 2],
        mut rows: Vec<Row>,
        skipped: Vec<String>,
    ) -> Self {
        // The higher reading is the nearer to what the machine can do, and the harder to match.
        let best = before.combine(after, f64::max);
        for row in &mut rows {
            let arithmetic = row.gflops
                / match row.dtype {
                    DType::Bf16 => best.bf16_gflops,
                    DType::I8 => best.int8_gflops.unwrap_or(f64::INFINITY),
                    _ => best.f32_gflops,
                };
            let memory = row.gbps / best.read_gbps;
            (row.bound, row.share) =
                if arithmetic > memory { ("arithmetic", arithmetic) } else { ("memory", memory) };
        }
        let drift = before.combine(after, |a, b| (a / b).max(b / a));
        Self {
            processor: gpu.map_or_else(processor, |gpu| gpu.card().name.clone()),
            isa: if gpu.is_some() { "cuda" } else { context.token().isa().name() },
            threads: if gpu.is_some() { 1 } else { context.executor().threads() },
            packed: !args.plain && gpu.is_none(),
            cold: !args.hot,
            ceilings_before: before,
            ceilings_after: after,
            steady: drift.f32_gflops.max(drift.bf16_gflops).max(drift.read_gbps) < STEADY,
            rows,
            skipped,
        }
    }
}

impl Report for Results {}

fn duration(seconds: f64) -> String {
    if seconds < 1e-3 { format!("{:.1} us", seconds * 1e6) } else { format!("{:.2} ms", seconds * 1e3) }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (state, form) =
            (if self.cold { "cold" } else { "hot" }, if self.packed { "packed" } else { "plain" });
        writeln!(f, "{}, {}, threads {}, {state} {form} weights", self.processor, self.isa, self.threads)?;
        for (when, ceilings) in [("before:", self.ceilings_before), ("after: ", self.ceilings_after)] {
            let Ceilings { f32_gflops, bf16_gflops, int8_gflops, read_gbps } = ceilings;
            let (int8, memory) = int8_gflops
                .map_or((String::new(), "copies"), |rate| (format!(" and int8 {rate:.0}"), "reads"));
            writeln!(
                f,
                "ceilings {when} f32 {f32_gflops:.0}, bf16 {bf16_gflops:.0}{int8} GFLOP/s, {memory} {read_gbps:.1} GB/s"
            )?;
        }
        writeln!(f)?;
        let header =
            ["workload", "median", "fastest", "GFLOP/s", "GB/s", "share", "of", "checked"].map(String::from);
        let rows = self.rows.iter().map(|row| {
            [
                row.workload.name.clone(),
                duration(row.median_seconds),
                duration(row.fastest_seconds),
                if row.flops > 0.0 { format!("{:.0}", row.gflops) } else { "-".into() },
                format!("{:.1}", row.gbps),
                format!("{:.0}%", 100.0 * row.share),
                row.bound.into(),
                format!("{:?}", row.checked).to_lowercase(),
            ]
        });
        table(f, b"<>>>>><<", std::iter::once(header).chain(rows))?;
        if !self.skipped.is_empty() {
            writeln!(f, "\nnot in this build: {}", self.skipped.join(", "))?;
        }
        if !self.steady {
            writeln!(f, "\nThe ceilings moved during the run, so the machine was busy. Run it again.")?;
        }
        Ok(())
    }
}
