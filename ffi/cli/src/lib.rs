//! The `opwright` command, for its own program and for the Python package's. It learns the operators from their
//! definitions, so a new one needs no code here.
//!
//! ```sh
//! opwright plan linear 'x=bf16[16,4096]' 'weight=bf16[4096,4096]'
//! opwright check linear
//! ```

mod bench;
mod call;
mod commands;
mod files;
mod memory;
mod output;
mod replace;
mod report;
mod shuffle;
mod source;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use opwright::cuda::Stream;
use opwright::{Context, Device, Isa, Pool, Token, ascend};

use crate::commands::{check, info, list, plan, run, verify};
pub use crate::memory::ExitOnFailure;
use crate::report::print;

/// Fast transformer operators.
#[derive(Parser)]
#[command(name = "opwright", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON instead of text
    #[arg(long, global = true, help_heading = "Global options")]
    json: bool,
    #[command(flatten)]
    machine: Machine,
}

#[derive(Subcommand)]
enum Command {
    /// List the operators of this build, or describe some of them
    List(list::Args),
    /// Show the devices, the instruction set and the threads
    Info,
    /// Show the inferred shapes and the tiling of a call, without running it
    Plan(plan::Args),
    /// Compare operators with their f64 references
    Check(check::Args),
    /// Time workloads, or one call, beside this machine's measured ceilings
    Bench(bench::Args),
    /// Run one operator on .safetensors files
    Run(run::Args),
    /// Check an installed tree against its manifest
    Verify(verify::Args),
}

/// What to run on, where it differs from the library's own choice.
#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
struct Machine {
    /// cpu, cuda[:N] or ascend[:N]
    #[arg(long, global = true, default_value = "cpu")]
    device: Device,
    /// The instruction set [default: OPWRIGHT_ISA, or the best one]
    #[arg(long, global = true)]
    isa: Option<Isa>,
    /// How many threads to use [default: OPWRIGHT_NUM_THREADS, or one for each core]
    #[arg(long, global = true, value_parser = clap::value_parser!(u16).range(1..=4096))]
    threads: Option<u16>,
}

impl Machine {
    /// A stream of the GPU that was asked for, if one was.
    fn stream(&self) -> Result<Option<Stream>> {
        Ok(if let Device::Cuda(ordinal) = self.device { Some(Stream::new(ordinal)?) } else { None })
    }

    /// Likewise for an NPU, with the kernels of the tree that this program is installed in.
    fn npu(&self) -> Result<Option<ascend::Stream>> {
        let Device::Ascend(ordinal) = self.device else { return Ok(None) };
        let folder = std::env::current_exe()?.with_file_name("../op_api/lib");
        // SAFETY: the bundle has put them there.
        Ok(Some(ascend::Stream::on(unsafe { ascend::Card::open(Some(ordinal), &folder) }?)?))
    }

    /// The context for a command that computes.
    fn context(&self) -> Result<Context<'static>> {
        let context = self.idle_context()?;
        memory::start_threads(context.executor())?;
        Ok(context)
    }

    /// One whose threads have not started.
    fn idle_context(&self) -> Result<Context<'static>> {
        let default = opwright::context()?;
        let token = self.isa.map_or(Ok(default.token()), Token::new)?;
        Ok(match self.threads {
            Some(threads) => Context::with_token(Box::leak(Box::new(Pool::new(threads.into()))), token),
            None => Context::with_token(default.executor(), token),
        })
    }
}

fn execute(Cli { command, json, machine }: Cli) -> Result<ExitCode> {
    match command {
        Command::List(args) => print(&list::list(&args)?, json),
        Command::Info => print(&info::info(&machine.idle_context()?), json),
        Command::Plan(args) => print(&plan::plan(&args, &machine)?, json),
        Command::Check(args) => print(&check::check(&args, &machine)?, json),
        Command::Bench(args) => {
            ensure!(!matches!(machine.device, Device::Ascend(_)), "bench cannot time an NPU");
            bench::bench(&args, &machine.context()?, machine.stream()?.as_ref(), json)
        }
        Command::Verify(args) => print(&verify::verify(args)?, json),
        Command::Run(args) => print(&run::run(&args, &machine)?, json),
    }
}

/// Runs a command line, which starts with the program's name, and returns the exit status.
///
/// `others` are the names and summaries of subcommands that the caller runs itself. The help lists them.
pub fn main(arguments: impl IntoIterator<Item = OsString>, others: &[(&'static str, &'static str)]) -> u8 {
    let others = others.iter().map(|&(name, summary)| clap::Command::new(name).about(summary));
    let mut command = Cli::command().subcommands(others);
    let parsed = command
        .try_get_matches_from_mut(arguments)
        .and_then(|matches| Cli::from_arg_matches(&matches).map_err(|error| error.format(&mut command)));
    match parsed.map(execute) {
        Ok(Ok(status)) => u8::from(status != ExitCode::SUCCESS),
        Ok(Err(error)) => {
            // Unlike `eprintln`, this does not panic where standard error is closed or full.
            _ = writeln!(std::io::stderr(), "error: {error:#}");
            1
        }
        Err(usage) => {
            _ = usage.print();
            usage.exit_code() as u8
        }
    }
}
