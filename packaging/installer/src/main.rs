//! The part of installing and uninstalling that a shell script cannot do safely.
//!
//! It comes with the tree that it works on, and only that tree's `install.sh` and `uninstall.sh` call it.
//!
//! ```sh
//! opwright-installer probe    # succeeds if it can run from where it is
//! opwright-installer install TREE VENDORS --force
//! opwright-installer uninstall TREE
//! ```

mod config;
mod install;
mod keep;
mod lock;
mod permissions;
mod signals;
mod staging;
mod uninstall;

use std::env;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};

fn run() -> Result<()> {
    let args: Vec<_> = env::args_os().skip(1).collect();
    match &args[..] {
        [command] if command == "probe" => Ok(()),
        [command, tree, vendors, flags @ ..] if command == "install" => {
            let given = |flag| flags.iter().any(|given| given == flag);
            let options = install::Options {
                for_all: given("--install-for-all"),
                force: given("--force"),
                join_cann: given("--join-cann"),
            };
            install::install(Path::new(tree), Path::new(vendors), &options)
        }
        [command, tree] if command == "uninstall" => uninstall::uninstall(Path::new(tree)),
        _ => bail!("run install.sh or uninstall.sh instead of this program"),
    }
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
