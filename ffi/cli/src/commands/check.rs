use std::fmt;

use anyhow::Result;
use opwright::{Definition, Token};
use serde::Serialize;

use crate::Machine;
use crate::call::select_operators;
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
    isas: Vec<&'static str>,
    seed: u64,
    operators: Vec<Outcome>,
}

#[derive(Serialize)]
struct Outcome {
    name: &'static str,
    /// How many cases passed, if all did.
    cases: Option<usize>,
    failure: Option<String>,
}

pub fn check(args: &Args, machine: &Machine) -> Result<Checked> {
    let context = machine.context()?;
    let lower =
        Token::available().take_while(|token| machine.isa.is_none() && token.isa() != context.token().isa());
    let tokens: Vec<_> = lower.chain([context.token()]).collect();
    let check = |definition: &'static Definition| {
        let outcome = opwright::check::samples(definition, &tokens, context.executor(), args.seed);
        let failure = outcome.as_ref().err().map(ToString::to_string);
        Outcome { name: definition.name, cases: outcome.ok(), failure }
    };
    let operators: Vec<_> = select_operators(&args.operators)?.into_iter().map(check).collect();
    Ok(Checked {
        passed: operators.iter().all(|outcome| outcome.failure.is_none()),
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
            None => [outcome.name.into(), "ok".into(), format!("{} cases", outcome.cases.unwrap_or(0))],
        };
        table(f, b"<<<", self.operators.iter().map(row))?;
        let passed = self.operators.iter().filter(|outcome| outcome.failure.is_none()).count();
        write!(f, "{passed} of {} operators passed on {}", self.operators.len(), self.isas.join(", "))
    }
}
