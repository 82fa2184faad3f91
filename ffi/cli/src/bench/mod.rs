//! `opwright bench`: checks a call, times it with cold weights, and compares that with what the
//! machine can do at best.

#[cfg(feature = "gmm")]
mod blocks;
mod ceiling;
mod cost;
mod gpu;
mod matrix_unit;
mod packing;
mod probe;
mod results;
mod timing;
mod workload;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use opwright::Context;
use opwright::cuda::Stream;

use self::ceiling::Gauge;
use self::results::Results;
use self::workload::Workload;
use crate::call::{Call, SYNTAX, is_weight};
use crate::files::{Inputs, typed_path};
use crate::report::{print, print_line};

#[derive(clap::Args)]
#[command(
    override_usage = "opwright bench [OPTIONS] [FILTER]...\n       opwright bench [OPTIONS] OPERATOR NAME=VALUE..."
)]
#[command(after_help = SYNTAX)]
pub struct Args {
    /// Parts of workloads' names [default: every workload], or an operator and its arguments
    #[arg(value_name = "FILTER")]
    words: Vec<String>,
    /// Take the workloads from this JSON file, not the built-in ones
    #[arg(long, value_name = "FILE", conflicts_with = "input", value_parser = typed_path())]
    workloads: Option<PathBuf>,
    /// A .safetensors file to take an operator's tensors from; may be repeated
    #[arg(short, long, value_name = "FILE", requires = "words", value_parser = typed_path())]
    input: Vec<PathBuf>,
    /// Leave weights plain instead of packing them
    #[arg(long)]
    plain: bool,
    /// Quantise weights that a workload leaves unquantised: int8, int4, w8a8, w4a8 or fp8; or replace them
    /// with random blocks of a GGUF format such as q4_k
    #[arg(long, value_name = "MODE", conflicts_with = "plain")]
    quant: Option<String>,
    /// Reuse one copy of the weights and caches, so that they may stay in the processor's cache
    #[arg(long)]
    hot: bool,
    /// How long to time each call for
    #[arg(long, default_value = "0.3", value_parser = seconds)]
    seconds: Duration,
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.trim().parse()?)?)
}

impl Args {
    /// The workloads that this build can run, and the names of the others.
    fn select(&self, on_gpu: bool) -> Result<(Vec<Workload>, Vec<String>)> {
        if let [operator, arguments @ ..] = &self.words[..]
            && (!self.input.is_empty() || arguments.iter().any(|word| word.contains('=')))
        {
            ensure!(self.workloads.is_none(), "give either --workloads or an operator with its arguments");
            let (name, operator) = (operator.clone(), operator.clone());
            return Ok((
                vec![Workload { name, operator, arguments: arguments.into(), packing: Vec::new() }],
                Vec::new(),
            ));
        }
        let all = workload::load(self.workloads.as_deref())?;
        let matches = |workload: &Workload, filter: &str| {
            workload.name.to_lowercase().contains(&filter.trim().to_lowercase())
        };
        for filter in &self.words {
            let names: Vec<_> = all.iter().map(|workload| &workload.name[..]).collect();
            let found = all.iter().any(|workload| matches(workload, filter));
            ensure!(found, "no workload has {filter:?} in its name; there are {}", names.join(", "));
        }
        let wanted = |workload: &Workload| {
            self.words.is_empty() || self.words.iter().any(|filter| matches(workload, filter))
        };
        let (present, absent): (Vec<_>, Vec<_>) = all.into_iter().filter(wanted).partition(|workload| {
            opwright::find(&workload.operator).is_some_and(|found| !on_gpu || found.has_cuda())
        });
        Ok((present, absent.into_iter().map(|workload| workload.name).collect()))
    }
}

/// Prints each row as it is measured: to standard error with `json`, whose one document comes at the end.
pub fn bench(args: &Args, context: &Context, gpu: Option<&Stream>, json: bool) -> Result<ExitCode> {
    let (inputs, (mut workloads, skipped)) = (Inputs::open(&args.input)?, args.select(gpu.is_some())?);
    let within = |workload: &Workload| format!("cannot time {}", workload.name);
    // A mistake in the last workload should not take until then to show.
    let parse = |workload: &mut Workload| {
        let call = Call::parse(&workload.operator, &workload.arguments, &inputs)?;
        let has_weights = call.definition.params.iter().any(is_weight);
        ensure!(has_weights || workload.packing.is_empty(), "it has no weight to quantise");
        if has_weights && !workload.packing.iter().any(|option| option.starts_with("quant=")) {
            workload.packing.extend(args.quant.iter().map(|quant| format!("quant={quant}")));
        }
        let packs = has_weights && !((args.plain || gpu.is_some()) && workload.packing.is_empty());
        let packing = packs.then(|| packing::packing(&workload.packing, &call)).transpose()?;
        Ok((call, packing))
    };
    let calls = workloads
        .iter_mut()
        .map(|workload| parse(workload).with_context(|| within(workload)))
        .collect::<Result<Vec<_>>>()?;

    let gauge = Gauge::new()?;
    let ceilings = || gpu.map_or_else(|| Ok(gauge.measure(context)), gpu::ceilings);
    let mut results = Results::new(context, gpu, args, ceilings()?, &workloads, skipped);
    for (workload, (call, packing)) in workloads.into_iter().zip(calls) {
        let timing = timing::measure(&call, packing.as_deref(), args, context, gpu)
            .with_context(|| within(&workload))?;
        let lines = results.add(workload, timing);
        if json {
            _ = writeln!(std::io::stderr(), "{lines}");
        } else if !print_line(&lines)? {
            return Ok(ExitCode::SUCCESS);
        }
    }
    results.finish(ceilings()?);
    print(&results, json)
}
