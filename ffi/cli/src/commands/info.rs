use std::fmt;

use opwright::cuda::Runtime;
use opwright::{Context, Device, Token};
use serde::Serialize;

use crate::report::{Report, table};

#[derive(Serialize)]
pub struct Info {
    version: &'static str,
    devices: Vec<String>,
    /// The back end that this build has GPU kernels for.
    backend: Option<&'static str>,
    /// A line about each GPU.
    gpus: Vec<String>,
    /// Why there is none, or why one cannot be used.
    gpu_problem: Option<String>,
    processor: String,
    isa: &'static str,
    available_isas: Vec<&'static str>,
    /// Why AMX is not among them, on a processor that has it.
    amx_problem: Option<String>,
    threads: usize,
    cache_bytes: usize,
    families: Vec<&'static str>,
}

pub fn info(context: &Context) -> Info {
    let hardware = context.hardware();
    let mut families: Vec<_> = opwright::definitions().map(|definition| definition.family).collect();
    families.dedup();
    let count = Runtime::linked().map_or(0, Runtime::count) as u16;
    let describe = |ordinal| -> opwright::Result<String> {
        let card = Runtime::linked()?.card(ordinal)?;
        let products = if card.gpu.blas { "cuBLASLt" } else { "our own kernel, as cuBLASLt was not found" };
        let (memory, multiprocessors) = (card.memory >> 20, card.gpu.multiprocessors);
        Ok(format!(
            "{}, {memory} MiB, {multiprocessors} multiprocessors; dense products by {products}",
            card.name
        ))
    };
    let cards: Vec<_> = (0..count.max(1)).map(describe).collect();
    Info {
        backend: Runtime::BACKEND,
        gpu_problem: match Runtime::BACKEND {
            Some(_) => cards.iter().find_map(|card| Some(card.as_ref().err()?.to_string())),
            None => Some("this build has no GPU code".into()),
        },
        gpus: cards.into_iter().flatten().collect(),
        version: env!("CARGO_PKG_VERSION"),
        devices: [Device::Cpu]
            .into_iter()
            .chain((0..count).map(Device::Cuda))
            .map(|device| device.to_string())
            .collect(),
        processor: processor(),
        isa: hardware.isa.name(),
        available_isas: Token::available().map(|token| token.isa().name()).collect(),
        amx_problem: Token::amx_refusal().map(|refusal| refusal.to_string()),
        threads: hardware.threads,
        cache_bytes: hardware.cache,
        families,
    }
}

/// The model's name or, where the kernel gives none, the architecture's.
pub fn processor() -> String {
    let text = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = text.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).into()
}

impl Report for Info {}

impl fmt::Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let problem = self.gpu_problem.iter().map(|problem| format!("none ({problem})"));
        let gpus: Vec<_> = self.gpus.iter().cloned().chain(problem).collect();
        let mut isa = format!("{} (of {})", self.isa, self.available_isas.join(", "));
        if let Some(problem) = &self.amx_problem {
            isa = format!("{isa}; {problem}");
        }
        let rows = [
            ("version", self.version.into()),
            ("devices", self.devices.join(", ")),
            ("GPU back end", self.backend.unwrap_or("none").into()),
            ("GPUs", gpus.join("; ")),
            ("processor", self.processor.clone()),
            ("instruction set", isa),
            ("threads", self.threads.to_string()),
            ("cache per core", format!("{} KiB", self.cache_bytes >> 10)),
            ("families", self.families.join(", ")),
        ];
        table(f, b"<<", rows.map(|(name, value)| [name.into(), value]))
    }
}
