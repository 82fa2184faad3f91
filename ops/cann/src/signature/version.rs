//! Which of an operator's parameters one entry point has, and in which order. All of it runs at compile time, where a
//! name that is no field stops the build.

use opwright_core::Spelling;

use super::Field;

/// Each list names fields, with spaces between them.
#[derive(Clone, Copy)]
pub(crate) struct Version {
    selection: Selection,
    /// What may not be null in it, though other versions lack it.
    requiring: &'static str,
    /// What it declares without `const`, unlike the other versions.
    unconst: &'static str,
    /// What it has other names for.
    renaming: &'static [(&'static str, &'static str)],
    /// Whether its names lack the suffix `Optional`.
    bare: bool,
}

#[derive(Clone, Copy)]
enum Selection {
    Without(&'static str),
    Taking(&'static str),
}

impl Version {
    pub(crate) const ALL: Self = Self::without("");

    const fn new(selection: Selection) -> Self {
        Self { selection, requiring: "", unconst: "", renaming: &[], bare: false }
    }

    /// All the other fields, in the order of their declaration.
    pub(crate) const fn without(fields: &'static str) -> Self {
        Self::new(Selection::Without(fields))
    }

    /// These fields, in this order.
    pub(crate) const fn taking(fields: &'static str) -> Self {
        Self::new(Selection::Taking(fields))
    }

    pub(crate) const fn requiring(self, fields: &'static str) -> Self {
        Self { requiring: fields, ..self }
    }

    pub(crate) const fn unconst(self, fields: &'static str) -> Self {
        Self { unconst: fields, ..self }
    }

    pub(crate) const fn renaming(self, renaming: &'static [(&'static str, &'static str)]) -> Self {
        Self { renaming, ..self }
    }

    pub(crate) const fn bare(self) -> Self {
        Self { bare: true, ..self }
    }

    /// For each of the operator's `N` fields, its place among this version's parameters.
    pub(crate) const fn places<const N: usize>(self, all: &[Field]) -> [Option<usize>; N] {
        let (Selection::Without(names) | Selection::Taking(names)) = self.selection;
        let mut places = listed::<N>(names, all);
        if let Selection::Without(_) = self.selection {
            let (mut index, mut next) = (0, 0);
            while index < N {
                places[index] = if places[index].is_none() { Some(next) } else { None };
                next += places[index].is_some() as usize;
                index += 1;
            }
        }
        places
    }

    /// How many parameters there are among `places`.
    pub(crate) const fn count(places: &[Option<usize>]) -> usize {
        match places {
            [] => 0,
            [first, rest @ ..] => first.is_some() as usize + Self::count(rest),
        }
    }

    /// Its `M` parameters, of the operator's `N`.
    pub(crate) const fn select<const M: usize, const N: usize>(self, all: &[Field; N]) -> [Field; M] {
        let mut fields = *all;
        let mut index = 0;
        while index < self.renaming.len() {
            let (field, name) = self.renaming[index];
            fields[position(field, all)].param.name = name;
            index += 1;
        }

        let places = self.places::<N>(all);
        let required = listed::<N>(self.requiring, all);
        let mutable = listed::<N>(self.unconst, all);
        let mut selected = [all[0]; M];
        index = 0;
        while index < N {
            let mut field = fields[index];
            if required[index].is_some() {
                field.param.default = None;
            }
            if mutable[index].is_some() {
                field.spelling = Spelling::Mutable;
            }
            let name = field.param.name;
            let (stem, suffix) = name.split_at(name.len().saturating_sub("Optional".len()));
            if self.bare && suffix.eq_ignore_ascii_case("Optional") {
                field.param.name = stem;
            }
            if let Some(place) = places[index] {
                selected[place] = field;
            }
            index += 1;
        }
        selected
    }
}

/// For each of the `N` fields, its place among `names`.
const fn listed<const N: usize>(mut names: &str, fields: &[Field]) -> [Option<usize>; N] {
    let mut places = [None; N];
    let mut count = 0;
    while !names.is_empty() {
        let mut len = 0;
        while len < names.len() && names.as_bytes()[len] != b' ' {
            len += 1;
        }
        let (name, rest) = names.split_at(len);
        assert!(places[position(name, fields)].replace(count).is_none(), "a field is named twice");
        names = rest.trim_ascii_start();
        count += 1;
    }
    places
}

const fn position(name: &str, fields: &[Field]) -> usize {
    let mut index = 0;
    while !fields[index].name.eq_ignore_ascii_case(name) {
        index += 1;
    }
    index
}

/// The bytes of both strings.
pub(crate) const fn join<const N: usize>(first: &str, second: &str) -> [u8; N] {
    let mut bytes = [0; N];
    let (head, tail) = bytes.split_at_mut(first.len());
    head.copy_from_slice(first.as_bytes());
    tail.copy_from_slice(second.as_bytes());
    bytes
}
