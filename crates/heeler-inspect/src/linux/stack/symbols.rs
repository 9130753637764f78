//! Names for addresses: functions from symbol tables, lines and inlined calls from DWARF.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ffi::CStr;

use gimli::{EndianReader, LittleEndian};
use object::LittleEndian as Le;
use object::elf;
use object::read::elf::{SectionHeader, Sym};

use super::super::system::Bytes;
use super::image::Image;
use crate::Frame;

/// The most characters kept of a name. Those of nested generics run to many thousands.
const NAME_LIMIT: usize = 1_000;

/// The most inlined calls reported at one address.
const INLINED_LIMIT: usize = 32;

/// The most symbols read for one address.
const ALIAS_LIMIT: usize = 32;

struct Function {
    address: u64,
    size: u32,
    /// Where the name starts in the image.
    name: usize,
}

pub(super) struct Symbols {
    bytes: Bytes,
    /// In order of address.
    functions: Vec<Function>,
    lines: Option<addr2line::Context<EndianReader<LittleEndian, Bytes>>>,
}

impl Symbols {
    pub fn read(image: &Image) -> Self {
        let mut functions: Vec<_> = functions(image).unwrap_or_default();
        functions.sort_unstable_by_key(|function| function.address);
        Self { bytes: image.bytes.clone(), functions, lines: lines(image) }
    }

    /// Fills in `unnamed`, preceded by a frame for each call that was inlined at its offset.
    pub fn name(&self, unnamed: &Frame) -> Vec<Frame> {
        let mut names = self.names(unnamed.offset).into_iter();
        if names.len() > 1 {
            // The line tables describe only one of them, which may not be the one that was called.
            let function = names.next();
            return vec![Frame { function, same_code: names.collect(), ..unnamed.clone() }];
        }
        let mut frames = Vec::new();
        let found = self.lines.as_ref().map(|lines| lines.find_frames(unnamed.offset));
        if let Some(Ok(mut calls)) = found.map(addr2line::LookupResult::skip_all_loads) {
            while let Ok(Some(call)) = calls.next() {
                let name = call.function.as_ref().and_then(|function| function.raw_name().ok());
                let place = call.location.as_ref();
                frames.truncate(INLINED_LIMIT);
                frames.push(Frame {
                    function: name.as_deref().map(readable),
                    file: place.and_then(|place| place.file).map(source_path),
                    line: place.and_then(|place| place.line),
                    ..unnamed.clone()
                });
            }
        }
        let mut outermost = frames.pop().unwrap_or_else(|| unnamed.clone());
        // Line tables alone give bare names such as `lock`, so the symbol table's name is better.
        outermost.function = names.next().or(outermost.function);
        frames.push(outermost);
        frames
    }

    /// The start and length of the function that holds `address`.
    pub fn extent(&self, address: u64) -> Option<(u64, u64)> {
        self.holding(address).next().map(|function| (function.address, function.size.into()))
    }

    #[cfg(test)]
    pub fn extents(&self) -> Vec<(u64, u64)> {
        self.functions.iter().map(|function| (function.address, function.size.into())).collect()
    }

    /// One function may have several symbols.
    fn holding(&self, address: u64) -> impl Iterator<Item = &Function> {
        let before = &self.functions[..self.functions.partition_point(|it| it.address <= address)];
        let aliases = before.chunk_by(|one, other| one.address == other.address).next_back();
        aliases.into_iter().flatten().filter(move |it| address - it.address < it.size.into())
    }

    /// Several names mean that the compiler merged functions whose code was the same.
    fn names(&self, address: u64) -> BTreeSet<String> {
        let symbols = self.holding(address).take(ALIAS_LIMIT).filter_map(|function| {
            Some(
                CStr::from_bytes_until_nul(self.bytes.get(function.name..)?)
                    .ok()?
                    .to_string_lossy(),
            )
        });
        let (mangled, plain): (Vec<_>, Vec<_>) = symbols.partition(|symbol| is_mangled(symbol));
        // C's aliases are one function. Of `recv`, `__recv` and `__libc_recv`, programs call the first.
        let plainness =
            |name: &&Cow<str>| (name.starts_with('_'), name.find('@').unwrap_or(name.len()));
        mangled
            .iter()
            .chain(plain.iter().min_by_key(plainness))
            .map(|name| readable(name))
            .collect()
    }
}

fn functions(image: &Image) -> Option<Vec<Function>> {
    let sections = image.sections()?;
    let tables =
        [elf::SHT_SYMTAB, elf::SHT_DYNSYM].map(|kind| sections.symbols(Le, &*image.bytes, kind));
    let table = tables.into_iter().flatten().find(|table| !table.is_empty())?;
    let names = sections.section(table.string_section()).ok()?.sh_offset(Le) as usize;
    let defined =
        table.iter().filter(|symbol| symbol.st_type() == elf::STT_FUNC && !symbol.is_undefined(Le));
    let functions = defined.map(|symbol| Function {
        address: symbol.st_value(Le),
        size: symbol.st_size(Le).try_into().unwrap_or(u32::MAX),
        name: names.saturating_add(symbol.st_name(Le) as usize),
    });
    Some(functions.collect())
}

fn lines(image: &Image) -> Option<addr2line::Context<EndianReader<LittleEndian, Bytes>>> {
    image.section(".debug_info")?;
    let whole = EndianReader::new(image.bytes.clone(), LittleEndian);
    let dwarf = gimli::Dwarf::load(|section| {
        Ok::<_, gimli::Error>(whole.range(image.section(section.name()).unwrap_or(0..0)))
    });
    addr2line::Context::from_dwarf(dwarf.ok()?).ok()
}

/// Only the prefix tells: a C function `a` would pass for a C++ type.
fn is_mangled(symbol: &str) -> bool {
    symbol.starts_with("_Z") || symbol.starts_with("_R")
}

/// A symbol as it was written in the source.
fn readable(symbol: &str) -> String {
    let unversioned = symbol.split('@').next().unwrap_or(symbol);
    let name = unversioned.trim_start_matches("__GI_");
    let name =
        if is_mangled(name) { addr2line::demangle_auto(name.into(), None) } else { name.into() };
    as_method(&name).as_deref().unwrap_or(&name).chars().take(NAME_LIMIT).collect()
}

/// `a::Type::method` for Rust's `<a::Type>::method` and `<a::Type as Trait>::method`, if the type
/// is a plain path.
fn as_method(name: &str) -> Option<String> {
    let (qualified, method) = name.strip_prefix('<')?.split_once(">::")?;
    let owner = qualified.split(" as ").next()?.trim_start_matches('&');
    let is_path = owner.contains("::") && !owner.contains([' ', '(', '[', '*']);
    (is_path && !qualified.contains('<')).then(|| format!("{owner}::{method}"))
}

/// Drops the start of a path in the standard library or in Cargo's cache, up to the directory that
/// is named by a hash.
fn source_path(path: &str) -> String {
    let hashed =
        path.strip_prefix("/rustc/").or_else(|| Some(path.split_once("/registry/src/")?.1));
    let within = hashed.and_then(|rest| rest.split_once('/'));
    within.map_or(path, |(_, rest)| rest).chars().take(NAME_LIMIT).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mangled_names_are_demangled() {
        assert_eq!(readable("a"), "a");
        assert_eq!(readable("pthread_cond_wait@@GLIBC_2.3.2"), "pthread_cond_wait");
        assert_eq!(readable("_ZN4shop4saveEi"), "shop::save(int)");
        assert_eq!(readable("_ZN4shop4save17h0123456789abcdefE.llvm.42"), "shop::save");
        assert_eq!(readable("_RNvCs1234_4shop4save"), "shop::save");
    }

    #[test]
    fn methods_and_paths_are_shortened_where_that_is_unambiguous() {
        let read = "<std::net::tcp::TcpStream as std::io::Read>::read";
        assert_eq!(readable(read), "std::net::tcp::TcpStream::read");
        assert_eq!(readable("<shop::Db>::save::<u8>"), "shop::Db::save::<u8>");
        for kept in ["<F as core::future::Future>::poll", "<a::B<<C as D>::E> as F>::g", "<"] {
            assert_eq!(readable(kept), kept);
        }
        let cached = "/home/a/.cargo/registry/src/index-1949cf8c/tokio-1.55.1/src/lib.rs";
        assert_eq!(source_path(cached), "tokio-1.55.1/src/lib.rs");
        assert_eq!(source_path("/rustc/59807616/library/std/src/rt.rs"), "library/std/src/rt.rs");
    }
}
