//! One object of a workloads file, as people and their scripts write it.

use std::fmt;

use anyhow::{Context, Result, bail};
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// The fields that have not been taken yet. In their names letter case does not matter, and `-` or a space is `_`.
#[derive(Default)]
pub struct Entry(Vec<Field>);

struct Field {
    name: String,
    as_typed: String,
    value: Value,
}

impl Entry {
    /// Whether a field that may be left out is there. "none" and "" stand for nothing, as `null` does.
    pub fn has(&mut self, name: &str) -> bool {
        let is_nothing = |text: &str| text.trim().is_empty() || text.trim().eq_ignore_ascii_case("none");
        self.0.retain(|field| field.name != name || !field.value.as_str().is_some_and(is_nothing));
        self.0.iter().any(|field| field.name == name)
    }

    pub fn text(&mut self, name: &str) -> Result<String> {
        let index = self.0.iter().position(|field| field.name == name);
        match self.0.remove(index.with_context(|| format!("the field {name:?} is missing"))?).value {
            Value::String(text) => Ok(text),
            value @ (Value::Array(_) | Value::Object(_)) => bail!("{name}: expected one value, got {value}"),
            value => Ok(value.to_string()),
        }
    }

    /// Takes `3`, `3.0` and `"3"` alike.
    pub fn size(&mut self, name: &str) -> Result<u64> {
        let text = self.text(name)?;
        let is_size = |number: &f64| number.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(number);
        // In a string, "4.000" may as well be four thousand.
        let is_ambiguous = text.trim().ends_with(".000");
        let size = text.trim().parse().ok().filter(|number| is_size(number) && !is_ambiguous);
        Ok(size.with_context(|| format!("{name}: expected a whole number below 2^32, got {text:?}"))? as u64)
    }

    pub fn sizes<const N: usize>(&mut self, names: [&str; N]) -> Result<[u64; N]> {
        let mut sizes = [0; N];
        for (size, name) in sizes.iter_mut().zip(names) {
            *size = self.size(name)?;
        }
        Ok(sizes)
    }

    /// False if it is left out.
    pub fn flag(&mut self, name: &str) -> Result<bool> {
        if !self.has(name) {
            return Ok(false);
        }
        let text = self.text(name)?;
        match &text.trim().to_lowercase()[..] {
            "true" | "yes" | "1" | "1.0" => Ok(true),
            "false" | "no" | "0" | "0.0" => Ok(false),
            _ => bail!("{name}: expected true or false, got {text:?}"),
        }
    }

    /// A field that was not taken, and holds something.
    pub fn unused(&self) -> Option<&str> {
        self.0.iter().find(|field| field.value != "").map(|field| &field.as_typed[..])
    }
}

impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Entry {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a workload, which is an object with a name, a kind, a dtype and sizes")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut names = std::collections::HashSet::new();
        while let Some((as_typed, value)) = map.next_entry::<String, Value>()? {
            let name = as_typed.trim().to_lowercase().replace(['-', ' '], "_");
            if !names.insert(name.clone()) {
                return Err(A::Error::custom(format!("the field {name:?} is given twice")));
            }
            // A table that is saved as JSON gives each row every column, with `null` in those that do not apply.
            if !value.is_null() {
                self.0.push(Field { name, as_typed, value });
            }
        }
        Ok(self)
    }
}
