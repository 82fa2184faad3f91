//! Which operators ship.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use opwright_codegen::{Catalog, Operator};

/// Keeps the operators that `typed` names, or all if it is empty, and everything that those need.
pub fn select(mut catalog: Catalog, typed: &[String], experimental: bool) -> Result<Catalog> {
    let allowed = |operator: &&Operator| experimental || !operator.experimental;
    let mut pending: Vec<&Operator> = Vec::new();
    if typed.is_empty() {
        pending.extend(catalog.operators.iter().filter(allowed));
    }
    let words = typed.iter().flat_map(|list| list.split(|c: char| c == ',' || c == ';' || c.is_whitespace()));
    for word in words.filter(|word| !word.is_empty()) {
        let named = named(&catalog, word)?;
        ensure!(named.iter().any(allowed), "{word} is experimental, and ships only with --experimental");
        pending.extend(named.into_iter().filter(allowed));
    }
    ensure!(!pending.is_empty(), "--ops names no operator; --list shows them");

    let mut chosen = BTreeSet::new();
    while let Some(operator) = pending.pop() {
        if !chosen.insert(operator.name.clone()) {
            continue;
        }
        for name in &operator.needs {
            let needs = || format!("{} needs {name}", operator.name);
            let needed = catalog.find(name).with_context(|| needs() + ", and there is no such operator")?;
            ensure!(allowed(&needed), "{}, which ships only with --experimental", needs());
            pending.push(needed);
        }
    }
    catalog.operators.retain(|operator| chosen.contains(&operator.name));
    Ok(catalog)
}

pub fn names(catalog: &Catalog) -> Vec<&str> {
    catalog.operators.iter().map(|operator| operator.name.as_str()).collect()
}

/// A name that is both a family's and an operator's means the family. `family/operator` means the one.
fn named<'a>(catalog: &'a Catalog, word: &str) -> Result<Vec<&'a Operator>> {
    let name = word.to_lowercase().replace('-', "_");
    let matches = |op: &&Operator| {
        [&op.family, &op.name, &format!("{}/{}", op.family, op.name)]
            .iter()
            .any(|own| own.eq_ignore_ascii_case(&name))
    };
    let found: Vec<_> = catalog.operators.iter().filter(matches).collect();
    if found.is_empty() {
        let last = name.rsplit('/').next().unwrap_or(&name);
        let known = catalog.families().into_iter().chain(names(catalog));
        let nearest = known.min_by_key(|known| strsim::damerau_levenshtein(known, last)).unwrap_or_default();
        bail!("no family or operator is named {word:?}; did you mean {nearest}? --list shows them all");
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(typed: &[&str], experimental: bool) -> Result<String> {
        let operator = |family, name, needs: &[&str], experimental| {
            serde_json::json!({
                "name": name, "family": family, "needs": needs, "experimental": experimental,
                "summary": "", "doc": "", "formula": "", "params": [], "outputs": [],
            })
        };
        let operators = [
            operator("gmm", "pack", &["unpack"], false),
            operator("gmm", "unpack", &["pack"], false),
            operator("gmm", "linear", &["pack"], false),
            operator("ffn", "ffn", &["linear"], false),
            operator("ffn", "gated_ffn", &[], false),
            operator("ffn", "sparse_ffn", &[], true),
        ];
        let catalog = serde_json::from_value(serde_json::json!({ "format": 1, "operators": operators }))?;
        let typed: Vec<_> = typed.iter().map(ToString::to_string).collect();
        Ok(names(&select(catalog, &typed, experimental)?).join(" "))
    }

    #[test]
    fn needs_are_followed_to_the_end_and_through_cycles() {
        assert_eq!(chosen(&["ffn/ffn"], false).unwrap(), "pack unpack linear ffn");
        assert_eq!(chosen(&["ffn"], false).unwrap(), "pack unpack linear ffn gated_ffn");
        assert_eq!(chosen(&[" Gated-FFN, ", "PACK;pack\r"], false).unwrap(), "pack unpack gated_ffn");
    }

    #[test]
    fn experimental_operators_ship_only_on_request() {
        assert!(!chosen(&[], false).unwrap().contains("sparse_ffn"));
        assert!(chosen(&[], true).unwrap().contains("sparse_ffn"));
        assert!(chosen(&["sparse_ffn"], false).unwrap_err().to_string().contains("--experimental"));
    }

    #[test]
    fn a_wrong_or_empty_name_is_an_error() {
        assert!(chosen(&["pack,liner"], false).unwrap_err().to_string().contains("did you mean linear?"));
        assert!(chosen(&[" , "], false).unwrap_err().to_string().contains("names no operator"));
    }
}
