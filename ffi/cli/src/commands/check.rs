use std::fmt;

use anyhow::Result;
use opwright::ascend::Support;
use opwright::{Definition, Token};
use serde::Serialize;

use crate::Machine;
use crate::call::{names, select_operators};
use crate::report::{Report, table};

#[derive(clap::Args)]
#[command(
    after_help = "Every instruction set up to the current one is checked, or with --isa that one alone."
)]
pub struct Args {
    /// Operators or families [default: all]
    #[arg(value_name = "OPERATOR")]
    operators: Vec<String>,
    /// Draw the sample cases from this seed
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[derive(Serialize)]
pub struct Checked {
    passed: bool,
    device: String,
    isas: Vec<&'static str>,
    seed: u64,
    operators: Vec<Outcome>,
    /// Those with no kernel for the device.
    missing: Vec<&'static str>,
}

#[derive(Serialize)]
struct Outcome {
    name: &'static str,
    /// How many cases passed, if all did.
    cases: Option<usize>,
    /// How many were left out, as the device or the build lacks their dtype or one of their options.
    refused: usize,
    failure: Option<String>,
}

pub fn check(args: &Args, machine: &Machine) -> Result<Checked> {
    let context = machine.context()?;
    let lower =
        Token::available().take_while(|token| machine.isa.is_none() && token.isa() != context.token().isa());
    let (gpu, npu) = (machine.stream()?, machine.npu()?);
    let tokens: Vec<_> = lower.chain([context.token()]).filter(|_| gpu.is_none() && npu.is_none()).collect();
    let check = |definition: &'static Definition| {
        let outcome = match (&gpu, &npu) {
            (Some(gpu), _) => opwright::check::samples_on_gpu(gpu, definition, args.seed),
            (_, Some(npu)) => opwright::check::samples_on_npu(npu, definition, args.seed),
            _ => opwright::check::samples(definition, &tokens, context.executor(), args.seed)
                .map(|cases| [cases, 0]),
        };
        let failure = match &outcome {
            Ok([0, refused]) if *refused > 0 => Some("this SoC or build has none of its dtypes".into()),
            outcome => outcome.as_ref().err().map(ToString::to_string),
        };
        let (cases, refused) = outcome.map_or((None, 0), |[cases, refused]| (Some(cases), refused));
        Outcome { name: definition.name, cases, refused, failure }
    };
    // One that is asked for by name is tried, and so refused in its own words.
    let is_named = |definition: &Definition| args.operators.iter().any(|typed| names(typed, definition.name));
    let has_kernel = |definition: &Definition| {
        (gpu.is_none() || definition.has_cuda())
            && (npu.is_none() || definition.ascend_support() == Support::Kernels)
    };
    let (present, absent): (Vec<_>, Vec<_>) = select_operators(&args.operators)?
        .into_iter()
        .partition(|definition| has_kernel(definition) || is_named(definition));
    let is_lacking = |outcome: &Outcome| {
        outcome.cases == Some(0) && !args.operators.iter().any(|typed| names(typed, outcome.name))
    };
    let (lacking, operators): (Vec<_>, Vec<_>) = present.into_iter().map(check).partition(is_lacking);
    Ok(Checked {
        passed: operators.iter().all(|outcome| outcome.failure.is_none()),
        device: gpu
            .map(|gpu| &gpu.card().name)
            .or(npu.map(|npu| &npu.card().name))
            .map_or("cpu".into(), String::clone),
        missing: absent
            .iter()
            .map(|definition| definition.name)
            .chain(lacking.iter().map(|outcome| outcome.name))
            .collect(),
        isas: tokens.iter().map(|token| token.isa().name()).collect(),
        seed: args.seed,
        operators,
    })
}

impl Report for Checked {
    fn passed(&self) -> bool {
        self.passed
    }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let row = |outcome: &Outcome| match &outcome.failure {
            Some(failure) => [outcome.name.into(), "FAILED".into(), failure.clone()],
            None if outcome.refused > 0 => {
                let counts = format!(
                    "{} cases, and {} with dtypes or options that this device or build lacks",
                    outcome.cases.unwrap_or(0),
                    outcome.refused
                );
                [outcome.name.into(), "ok".into(), counts]
            }
            None => [outcome.name.into(), "ok".into(), format!("{} cases", outcome.cases.unwrap_or(0))],
        };
        table(f, b"<<<", self.operators.iter().map(row))?;
        if !self.missing.is_empty() {
            writeln!(f, "no kernel for this device: {}", self.missing.join(", "))?;
        }
        let place = if self.isas.is_empty() { self.device.clone() } else { self.isas.join(", ") };
        let passed = self.operators.iter().filter(|outcome| outcome.failure.is_none()).count();
        write!(f, "{passed} of {} operators passed on {place}", self.operators.len())
    }
}
