//! What can be checked from the files alone, and so for any processor.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use object::read::archive::ArchiveFile;
use object::read::elf::ElfFile64;
use object::{Architecture, Endianness, Object, ObjectSymbol};
use opwright_codegen::Catalog;
use opwright_codegen::c::Symbols;

use crate::build::Products;
use crate::options::{Glibc, Options, Target};

type Elf<'a> = ElfFile64<'a, Endianness>;

/// Checks the processor and the exported symbols, and returns the oldest glibc that will do.
pub fn check(products: &Products, catalog: &Catalog, options: &Options) -> Result<Glibc> {
    let parse = |bytes| Elf::parse(bytes).context("cargo made something that is not a 64-bit ELF file");
    let (operators, runtime) = (parse(&products.operators[..])?, parse(&products.runtime[..])?);
    check_operators("libcust_opapi.so", names(&operators, true)?, catalog)?;
    let provided = names(&runtime, true)?;
    for needed in names(&operators, false)?.into_iter().filter(|name| name.starts_with("owrt")) {
        ensure!(provided.contains(needed), "libopwright_runtime.so lacks {needed}");
    }
    if !options.soc.is_empty() {
        let stray = provided.iter().find(|name| !name.to_lowercase().starts_with("ow"));
        ensure!(stray.is_none(), "libopwright_runtime.so exports {stray:?}, which could hide CANN's own");
    }
    let mut archived = archive_index(&products.archive).context("cannot read libopwright.a")?;
    for name in provided.into_iter().filter(|name| name.starts_with("acl")) {
        ensure!(archived.remove(name), "libopwright.a lacks {name}");
    }
    if options.soc.is_empty() {
        check_operators("libopwright.a", archived, catalog)?;
    }

    let expected = match options.target {
        Target::X86_64 => Architecture::X86_64,
        Target::Aarch64 => Architecture::Aarch64,
    };
    let mut glibc = Glibc::OLDEST;
    for file in [operators, runtime, parse(&products.command[..])?, parse(&products.installer[..])?] {
        ensure!(
            file.architecture() == expected,
            "expected code for {expected:?}, got {:?}",
            file.architecture()
        );
        glibc = glibc.max(glibc_of(&file)?);
    }
    if let Some(promised) = options.glibc {
        ensure!(glibc <= promised, "the build needs glibc {glibc}, and not {promised} as asked");
    }
    Ok(glibc)
}

fn names<'a>(file: &Elf<'a>, defined: bool) -> Result<BTreeSet<&'a str>> {
    let symbols =
        file.dynamic_symbols().filter(|symbol| symbol.is_global() && symbol.is_undefined() != defined);
    Ok(symbols.map(|symbol| symbol.name()).collect::<Result<_, _>>()?)
}

fn archive_index(archive: &[u8]) -> Result<BTreeSet<&str>> {
    let symbols = ArchiveFile::parse(archive)?.symbols()?.context("it has no index")?;
    symbols.map(|symbol| Ok(str::from_utf8(symbol?.name())?)).collect()
}

fn check_operators(library: &str, mut exported: BTreeSet<&str>, catalog: &Catalog) -> Result<()> {
    for operator in &catalog.operators {
        for symbol in Symbols::of(operator).all() {
            let name = &operator.name;
            ensure!(exported.remove(&*symbol), "{library} lacks {symbol}, which the operator {name} needs");
        }
    }
    // CANN's consumers look these up in each vendor's library, so a stray one would replace CANN's own.
    if let Some(stray) = exported.iter().find(|name| name.starts_with("acl")) {
        bail!("{library} exports {stray}, which belongs to no operator that ships");
    }
    Ok(())
}

/// The newest `GLIBC_2.x` among the versions that the file asks the loader for.
fn glibc_of(file: &Elf) -> Result<Glibc> {
    let (endian, sections) = (file.endian(), file.elf_section_table());
    let Some((mut libraries, strings)) = sections.gnu_verneed(endian, file.data())? else {
        return Ok(Glibc::OLDEST);
    };
    let strings = sections.strings(endian, file.data(), strings)?;
    let mut newest = Glibc::OLDEST;
    while let Some((_, mut versions)) = libraries.next()? {
        while let Some(version) = versions.next()? {
            let name = str::from_utf8(version.name(endian, strings)?)?;
            let minor = name.strip_prefix("GLIBC_2.").and_then(|rest| rest.split('.').next()?.parse().ok());
            newest = newest.max(Glibc(minor.unwrap_or(0)));
        }
    }
    Ok(newest)
}
