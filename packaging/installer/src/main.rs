//! The part of installing and uninstalling that a shell script cannot do safely.
//!
//! It sits in the tree that it works on, and only that tree's `install.sh` and `uninstall.sh` call it.
//!
//! ```sh
//! opwright-installer install TREE --force
//! opwright-installer uninstall TREE
//! ```

mod config;
mod install;
mod uninstall;

use std::env;
use std::fs::File;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};

/// Waits until no other installer is at work in `folder`. The lock is on the folder itself, so it
/// leaves no file behind, and it ends with the process however that ends.
fn lock(folder: &Path) -> Result<File> {
    let lock = || {
        let file = File::open(folder)?;
        if file.try_lock().is_err() {
            eprintln!("Waiting for another installer in {}", folder.display());
            file.lock()?;
        }
        anyhow::Ok(file)
    };
    lock().with_context(|| format!("cannot lock {}", folder.display()))
}

fn run() -> Result<()> {
    let mut args = env::args_os().skip(1);
    let (command, tree) = (args.next().unwrap_or_default(), args.next().unwrap_or_default());
    let flags: Vec<_> = args.collect();
    let given = |flag| flags.iter().any(|given| given == flag);
    match command.to_str() {
        Some("install") => {
            let (for_all, force, join_cann) =
                (given("--install-for-all"), given("--force"), given("--join-cann"));
            install::install(Path::new(&tree), &install::Options { for_all, force, join_cann })
        }
        Some("uninstall") => uninstall::uninstall(Path::new(&tree)),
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
