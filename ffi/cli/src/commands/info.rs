use std::fmt;

use opwright::{Context, Device, Token};
use serde::Serialize;

use crate::report::{Report, table};

#[derive(Serialize)]
pub struct Info {
    version: &'static str,
    devices: Vec<String>,
    processor: String,
    isa: &'static str,
    available_isas: Vec<&'static str>,
    threads: usize,
    cache_bytes: usize,
    families: Vec<&'static str>,
}

pub fn info(context: &Context) -> Info {
    let hardware = context.hardware();
    let mut families: Vec<_> = opwright::definitions().map(|definition| definition.family).collect();
    families.dedup();
    Info {
        version: env!("CARGO_PKG_VERSION"),
        devices: vec![Device::Cpu.to_string()],
        processor: processor(),
        isa: hardware.isa.name(),
        available_isas: Token::available().map(|token| token.isa().name()).collect(),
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
        let rows = [
            ("version", self.version.into()),
            ("devices", self.devices.join(", ")),
            ("processor", self.processor.clone()),
            ("instruction set", format!("{} (of {})", self.isa, self.available_isas.join(", "))),
            ("threads", self.threads.to_string()),
            ("cache per core", format!("{} KiB", self.cache_bytes >> 10)),
            ("families", self.families.join(", ")),
        ];
        table(f, b"<<", rows.map(|(name, value)| [name.into(), value]))
    }
}
