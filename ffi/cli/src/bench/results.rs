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
use crate::report::Report;

/// A run is steady if no ceiling moved by more than this factor.
const STEADY: f64 = 1.15;
const HEADINGS: [&str; 8] = ["workload", "median", "fastest", "GFLOP/s", "GB/s", "share", "of", "checked"];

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
    /// The width of the first column, which is fixed before any row is known.
    #[serde(skip)]
    name_width: usize,
}

#[derive(Serialize)]
struct Row {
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
    fn new(workload: Workload, Timing { times, cost, dtype, coverage }: Timing) -> Self {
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

    fn compare_with(&mut self, ceilings: Ceilings) {
        let arithmetic = self.gflops
            / match self.dtype {
                DType::Bf16 => ceilings.bf16_gflops,
                DType::I8 => ceilings.int8_gflops.unwrap_or(f64::INFINITY),
                _ => ceilings.f32_gflops,
            };
        let memory = self.gbps / ceilings.read_gbps;
        (self.bound, self.share) =
            if arithmetic > memory { ("arithmetic", arithmetic) } else { ("memory", memory) };
    }

    fn cells(&self) -> [String; 8] {
        [
            self.workload.name.clone(),
            duration(self.median_seconds),
            duration(self.fastest_seconds),
            if self.flops > 0.0 { format!("{:.0}", self.gflops) } else { "-".into() },
            format!("{:.1}", self.gbps),
            format!("{:.0}%", 100.0 * self.share),
            self.bound.into(),
            format!("{:?}", self.checked).to_lowercase(),
        ]
    }
}

impl Results {
    pub fn new(
        context: &Context,
        gpu: Option<&Stream>,
        args: &Args,
        before: Ceilings,
        workloads: &[Workload],
        skipped: Vec<String>,
    ) -> Self {
        let widths = workloads.iter().map(|workload| workload.name.chars().count());
        Self {
            processor: gpu.map_or_else(processor, |gpu| gpu.card().name.clone()),
            isa: if gpu.is_some() { "cuda" } else { context.token().isa().name() },
            threads: if gpu.is_some() { 1 } else { context.executor().threads() },
            packed: !args.plain && gpu.is_none(),
            cold: !args.hot,
            ceilings_before: before,
            ceilings_after: before,
            steady: true,
            rows: Vec::new(),
            skipped,
            name_width: widths.fold(HEADINGS[0].len(), usize::max),
        }
    }

    /// Adds a row, and returns its text. The first comes with the heading.
    pub fn add(&mut self, workload: Workload, timing: Timing) -> String {
        let mut row = Row::new(workload, timing);
        row.compare_with(self.ceilings_before);
        let heading = if self.rows.is_empty() { self.heading() } else { String::new() };
        let line = self.line(row.cells());
        self.rows.push(row);
        heading + &line
    }

    pub fn finish(&mut self, after: Ceilings) {
        // The higher reading is the nearer to what the machine can do, and the harder to match.
        let best = self.ceilings_before.combine(after, f64::max);
        self.rows.iter_mut().for_each(|row| row.compare_with(best));
        let drift = self.ceilings_before.combine(after, |a, b| (a / b).max(b / a));
        self.steady = drift.f32_gflops.max(drift.bf16_gflops).max(drift.read_gbps) < STEADY;
        self.ceilings_after = after;
    }

    fn heading(&self) -> String {
        let Self { processor, isa, threads, .. } = self;
        let state = if self.cold { "cold" } else { "hot" };
        let form = if self.packed { "packed" } else { "plain" };
        format!(
            "{processor}, {isa}, threads {threads}, {state} {form} weights\nceilings before: {}\n\n{}\n",
            rates(self.ceilings_before),
            self.line(HEADINGS.map(String::from))
        )
    }

    fn line(&self, [name, median, fastest, gflops, gbps, share, bound, checked]: [String; 8]) -> String {
        let padding = " ".repeat(self.name_width - name.chars().count());
        format!(
            "{name}{padding}  {median:>10}  {fastest:>10}  {gflops:>7}  {gbps:>6}  {share:>5}  {bound:<10}  {checked}"
        )
    }
}

fn duration(seconds: f64) -> String {
    if seconds < 1e-3 { format!("{:.1} us", seconds * 1e6) } else { format!("{:.2} ms", seconds * 1e3) }
}

fn rates(Ceilings { f32_gflops, bf16_gflops, int8_gflops, read_gbps }: Ceilings) -> String {
    let (int8, memory) =
        int8_gflops.map_or((String::new(), "copies"), |rate| (format!(" and int8 {rate:.0}"), "reads"));
    format!("f32 {f32_gflops:.0}, bf16 {bf16_gflops:.0}{int8} GFLOP/s, {memory} {read_gbps:.1} GB/s")
}

impl Report for Results {}

/// What follows the rows, which [`Results::add`] has given already.
impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.rows.is_empty() {
            f.write_str(&self.heading())?;
        }
        writeln!(f, "\nceilings after:  {}", rates(self.ceilings_after))?;
        if !self.skipped.is_empty() {
            writeln!(f, "\nnot in this build: {}", self.skipped.join(", "))?;
        }
        if !self.steady {
            writeln!(f, "\nThe ceilings moved during the run, so the machine was busy. Run it again.")?;
        }
        Ok(())
    }
}
