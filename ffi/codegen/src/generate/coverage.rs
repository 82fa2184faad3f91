//! The table of ops-transformer's operators that ends the manual's page on CANN.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use opwright::{Coverage, UPSTREAM, Upstream};
use opwright_codegen::{Catalog, File};

use super::reference::NOTICE;

const PAGE: &str = "docs/cann.md";

/// The page as it is, with all that follows its notice written anew.
pub fn page(root: &Path, catalog: &Catalog) -> Result<File> {
    let text = std::fs::read_to_string(root.join(PAGE)).with_context(|| format!("cannot read {PAGE}"))?;
    let (own, _) = text.split_once(NOTICE).with_context(|| format!("{PAGE} lacks the line {NOTICE}"))?;
    let mut operators =
        Vec::from_iter(UPSTREAM.iter().copied().flatten().filter(|operator| operator.family != "math"));
    operators.sort_by_key(|operator| (operator.family, operator.name));
    let rows = operators.iter().map(|operator| row(operator, catalog)).collect::<Result<String>>()?;

    let count = |wanted: fn(&Coverage) -> bool| {
        operators.iter().filter(|operator| wanted(&operator.coverage)).count()
    };
    let summary = format!(
        "Of its {} operators, {} have entry points. For {} more no open caller shows a signature, and native operators \
         compute them.\nThe other {} look after the links between NPUs. Versions that are not listed are missing.",
        operators.len(),
        count(|coverage| matches!(coverage, Coverage::EntryPoints(_))),
        count(|coverage| matches!(coverage, Coverage::Native(..))),
        count(|coverage| matches!(coverage, Coverage::Housekeeping)),
    );
    Ok(File::new(
        PAGE,
        format!("{own}{NOTICE}\n{summary}\n\n| Family | Operator | Entry points |\n|---|---|---|\n{rows}"),
    ))
}

fn row(Upstream { family, name, coverage }: &Upstream, catalog: &Catalog) -> Result<String> {
    let link = |name: &str| {
        ensure!(catalog.find(name).is_some(), "there is no operator {name}");
        Ok(format!("[`{name}`](operators/{name}.md)"))
    };
    let served = match coverage {
        Coverage::EntryPoints(versions) => {
            versions.iter().map(|version| link(version.name)).collect::<Result<Vec<_>>>()?.join(", ")
        }
        Coverage::Native(natives, note) => {
            let links = natives.iter().copied().map(link).collect::<Result<Vec<_>>>()?;
            format!("none. Natively it is {}. {note}", links.join(", "))
        }
        Coverage::Housekeeping => "none, as it has nothing to do here".into(),
    };
    Ok(format!("| {family} | `{name}` | {served} |\n"))
}
