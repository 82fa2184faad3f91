//! The `opwright` program of a bundle.

use std::process::ExitCode;

use opwright_cli::ExitOnFailure;

#[global_allocator]
static ALLOCATOR: ExitOnFailure = ExitOnFailure;

fn main() -> ExitCode {
    opwright_cli::main(std::env::args_os(), &[]).into()
}
