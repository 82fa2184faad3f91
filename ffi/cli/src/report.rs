//! What a command prints: one value, as text or as JSON.

use std::fmt::{self, Display};
use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use opwright::{Layout, Value};
use serde::Serialize;
use serde_json::json;

pub trait Report: Display + Serialize {
    /// Whether the command exits with success.
    fn passed(&self) -> bool {
        true
    }
}

pub fn print(report: &impl Report, json: bool) -> Result<ExitCode> {
    let text = if json { serde_json::to_string_pretty(report)? } else { report.to_string() };
    print_line(text.trim_end())?;
    Ok(if report.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns false if the reader, such as `head`, has seen all that it wants.
pub fn print_line(text: &str) -> Result<bool> {
    let mut stdout = std::io::stdout();
    match writeln!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write to standard output"),
    }
}

/// Writes aligned columns. `alignment` has a `<` or a `>` for each.
pub fn table<const N: usize>(
    f: &mut fmt::Formatter,
    alignment: &[u8; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> fmt::Result {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(widths).zip(alignment).map(|((cell, width), side)| match side {
            b'>' => format!("{cell:>width$}"),
            _ => format!("{cell:<width$}"),
        });
        writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())
    })
}

pub fn layout_json(layout: &Layout) -> serde_json::Value {
    json!({ "dtype": layout.dtype().name(), "shape": layout.shape() })
}

pub fn value_json(value: &Value<Layout>) -> serde_json::Value {
    match value {
        Value::Absent => json!(null),
        Value::Tensor(layout) => layout_json(layout),
        Value::Tensors(layouts) => layouts.iter().map(layout_json).collect(),
        Value::Int(int) => json!(int),
        Value::Ints(ints) => json!(ints[..]),
        Value::Float(float) => json!(float),
        Value::Bool(flag) => json!(flag),
        other => json!(other.to_string()),
    }
}
