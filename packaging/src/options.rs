//! The command line.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use opwright_device::toolchain::{Machine, Toolkit};
use semver::Version;

/// Builds operators into a self-extracting installer, tries it out, and prints its path.
#[derive(Parser)]
#[command(name = "cargo run -p packaging --")]
pub struct Options {
    /// Families or operators, with commas between them; what they need is added [default: all]
    #[arg(long, value_name = "NAMES", num_args = 1..)]
    pub ops: Vec<String>,
    /// Include the operators that are marked experimental
    #[arg(long)]
    pub experimental: bool,
    /// Print the operators that would ship, and build nothing
    #[arg(long)]
    pub list: bool,
    /// The name of the installed folder under vendors/, and of the bundle
    #[arg(long, alias = "vendor_name", value_name = "NAME", default_value = "opwright", value_parser = vendor)]
    pub vendor_name: String,
    /// The bundle's version, in semver
    #[arg(long, default_value = env!("CARGO_PKG_VERSION"), value_parser = version)]
    pub version: Version,
    /// The folder to write it in [default: dist]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// The processor to build for
    #[arg(long, ignore_case = true, default_value = std::env::consts::ARCH)]
    pub target: Target,
    /// The GPUs to build for: auto, cpu, nvidia, iluvatar, hygon, metax, moore or cambricon
    #[arg(long, value_name = "NAME", default_value = "cpu")]
    pub backend: String,
    /// The Ascend SoCs to build for: ascend310p, ascend910b, ascend910_93, ascend950, kirinx90, or their variants
    #[arg(long, value_name = "NAMES", num_args = 1.., conflicts_with_all = ["static_only", "glibc"])]
    pub soc: Vec<String>,
    /// Ship the Ascend kernels' sources instead of compiling them, which needs no CANN toolkit
    #[arg(long, requires = "soc")]
    pub jit: bool,
    /// Build only these variants of the Ascend kernels, by number or by dtype [default: all]
    #[arg(long, alias = "tiling_key", value_name = "KEYS", num_args = 1.., requires = "soc")]
    pub tiling_key: Vec<String>,
    /// For a SoC that is not known, write a package that installs nothing, instead of failing
    #[arg(long, requires = "soc")]
    pub empty_if_unknown: bool,
    /// Build for this glibc or later, such as 2.17. It needs cargo-zigbuild, and leaves out the C++ interface
    #[arg(long, value_name = "VERSION")]
    pub glibc: Option<Glibc>,
    /// Write a tarball of the static library and the headers instead
    #[arg(long = "static")]
    pub static_only: bool,
    /// Keep debug information and assertions, and optimise less
    #[arg(long)]
    pub debug: bool,
    /// The time on every file in the archive, in seconds since 1970
    #[arg(
        long,
        alias = "source_date_epoch",
        env = "SOURCE_DATE_EPOCH",
        value_name = "SECONDS",
        default_value_t = 946_684_800
    )]
    pub source_date_epoch: u64,
    /// Upstream's build script needs it to make a bundle at all.
    #[arg(long = "pkg", hide = true)]
    _pkg: bool,
}

impl Options {
    /// The toolkit of the GPU back end, unless the bundle is for the CPU alone.
    pub fn toolkit(&self) -> Result<Option<Toolkit>> {
        let toolkit =
            Machine::here().choose(&self.backend).map_err(anyhow::Error::msg).context("--backend")?;
        let native = self.glibc.is_none() && self.target.arch() == std::env::consts::ARCH;
        ensure!(
            native || toolkit.is_none(),
            "a GPU back end is built with this machine's toolkit, so without --target or --glibc"
        );
        Ok(toolkit)
    }

    pub fn stem(&self) -> String {
        let kind = if self.static_only { "-static" } else { "" };
        format!("{}{kind}-{}-linux-{}", self.vendor_name, self.version, self.target.arch())
    }

    pub fn file_name(&self) -> String {
        self.stem() + if self.static_only { ".tar.gz" } else { ".run" }
    }
}

/// The name goes into paths, search lists and the header script, so it is kept plain.
fn vendor(text: &str) -> Result<String> {
    let name = text.trim();
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    ensure!(
        plain && starts_well && name.len() <= 64 && !name.contains(".."),
        "expected up to 64 letters, digits, `_`, `-` and single dots, starting with a letter or digit"
    );
    ensure!(name != "config.ini", "that is the name of the list of vendors");
    Ok(name.into())
}

fn version(text: &str) -> Result<Version> {
    text.trim().trim_start_matches(['v', 'V']).parse().context("expected a semver version, such as 1.2.0")
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Target {
    #[value(name = "x86_64", aliases = ["x86-64", "amd64", "x86_64-unknown-linux-gnu"])]
    X86_64,
    #[value(aliases = ["arm64", "aarch64-unknown-linux-gnu"])]
    Aarch64,
}

impl Target {
    /// As `uname -m` prints it.
    pub fn arch(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    pub fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", self.arch())
    }

    /// The name of the GNU tool for it on this machine.
    pub fn tool(self, name: &str) -> String {
        if self.arch() == std::env::consts::ARCH {
            name.into()
        } else {
            format!("{}-linux-gnu-{name}", self.arch())
        }
    }
}

/// The minor number of a glibc version. The major one has been 2 since 1997.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Glibc(pub u32);

impl Glibc {
    /// The oldest that Rust supports.
    pub const OLDEST: Self = Self(17);
}

impl FromStr for Glibc {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let version = text.trim().strip_prefix("2.").and_then(|minor| minor.parse().ok()).map(Self);
        version
            .filter(|&version| version >= Self::OLDEST)
            .context("expected a version such as 2.28, from 2.17 on")
    }
}

impl fmt::Display for Glibc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "2.{}", self.0)
    }
}
