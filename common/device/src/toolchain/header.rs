//! Kernels' parameters are written once, in a small part of Rust, and this turns them into C++.
//!
//! A `params.rs` holds `#[repr(C)]` structs of numbers, arrays and other such structs, and constants of
//! those types.

use std::fmt::Write;

use syn::{Attribute, Expr, Item, Lit, LitInt, Member, Type};

/// The C++ header for the text of a `params.rs`.
pub fn header(rust: &str) -> syn::Result<String> {
    let mut text = String::from("// Generated from a params.rs.\n#pragma once\n");
    for item in syn::parse_file(rust)?.items {
        match &item {
            Item::Use(_) => {}
            Item::Const(constant) => {
                let declared = declare(&constant.ty, &constant.ident.to_string())?;
                _ = writeln!(text, "\nconstexpr {declared} = {};", value(&constant.expr)?);
            }
            Item::Struct(record) => {
                _ = writeln!(text, "\nstruct {}{} {{", alignment(&record.attrs)?, record.ident);
                for field in &record.fields {
                    let name = field.ident.as_ref().ok_or_else(|| unknown(field))?;
                    _ = writeln!(text, "    {};", declare(&field.ty, &name.to_string())?);
                }
                text.push_str("};\n");
            }
            _ => return Err(unknown(item)),
        }
    }
    Ok(text)
}

/// The `alignas` for a `#[repr(align(N))]`, if there is one.
fn alignment(attributes: &[Attribute]) -> syn::Result<String> {
    let mut text = String::new();
    for repr in attributes.iter().filter(|attribute| attribute.path().is_ident("repr")) {
        repr.parse_nested_meta(|hint| {
            if hint.path.is_ident("align") {
                let bytes;
                syn::parenthesized!(bytes in hint.input);
                text = format!("alignas({}) ", bytes.parse::<LitInt>()?);
            }
            Ok(())
        })?;
    }
    Ok(text)
}

fn declare(kind: &Type, name: &str) -> syn::Result<String> {
    match kind {
        Type::Path(kind) => Ok(format!("{} {name}", kind.path.require_ident()?)),
        Type::Array(array) => declare(&array.elem, &format!("{name}[{}]", value(&array.len)?)),
        _ => Err(unknown(kind)),
    }
}

fn value(expression: &Expr) -> syn::Result<String> {
    let list = |items: syn::Result<Vec<String>>| Ok(format!("{{{}}}", items?.join(", ")));
    match expression {
        Expr::Lit(syn::ExprLit { lit: Lit::Int(number), .. }) => Ok(number.base10_digits().into()),
        Expr::Lit(syn::ExprLit { lit: Lit::Bool(flag), .. }) => Ok(flag.value.to_string()),
        Expr::Path(name) => Ok(name.path.require_ident()?.to_string()),
        Expr::Cast(cast) => value(&cast.expr),
        Expr::Array(array) => list(array.elems.iter().map(value).collect()),
        Expr::Struct(record) => list(
            (record.fields.iter())
                .map(|field| match &field.member {
                    Member::Named(name) => Ok(format!(".{name} = {}", value(&field.expr)?)),
                    Member::Unnamed(_) => Err(unknown(field)),
                })
                .collect(),
        ),
        _ => Err(unknown(expression)),
    }
}

fn unknown(syntax: impl syn::spanned::Spanned) -> syn::Error {
    syn::Error::new(syntax.span(), "expected only structs and constants of numbers, arrays and structs")
}
