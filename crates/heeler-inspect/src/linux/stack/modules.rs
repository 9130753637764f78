//! Finding the executable or library behind an address, and remembering it.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use super::super::maps::Mapping;
use super::super::procfs::Task;
use super::super::system::{self, Bytes};
use super::image::Image;
use super::symbols::Symbols;
use crate::Frame;

/// The most modules kept from one inspection to the next.
const MODULE_LIMIT: usize = 64;

/// The most addresses whose names are kept, for each module.
const NAMED_LIMIT: usize = 2_048;

/// The largest module that is copied out of a process when its file cannot be opened.
const COPY_LIMIT: u64 = 64 << 20;

/// Enough of a file's start to hold its headers and build id, and so to identify it.
const HEADER_LENGTH: usize = 1_024;

/// A process's memory map, as read for one inspection.
pub(in super::super) struct AddressSpace {
    pub(super) task: Task,
    /// In order of address.
    mappings: Vec<Mapping>,
    /// The module of each mapping looked up so far, by the mapping's start.
    identified: HashMap<u64, Option<Identity>>,
}

impl AddressSpace {
    pub fn read(task: Task) -> io::Result<Self> {
        // Any thread of a process will do, and the calling one cannot end meanwhile.
        let task = if task.is_own() { Task::own(system::current_thread()) } else { task };
        let mappings = task.text("maps")?.lines().filter_map(Mapping::parse).collect();
        Ok(Self { task, mappings, identified: HashMap::new() })
    }

    pub fn is_64_bit(&self) -> bool {
        self.mappings.last().is_some_and(|last| last.addresses.end > 1 << 32)
    }

    pub fn has_io_uring(&self) -> bool {
        self.mappings.iter().any(|mapping| mapping.path == "anon_inode:[io_uring]")
    }

    fn mapping_from(&self, address: u64) -> Option<&Mapping> {
        self.mappings.get(self.mappings.partition_point(|it| it.addresses.end <= address))
    }

    /// The end of the mapping that holds `address`, or else of the next one.
    pub fn end_of_mapping_from(&self, address: u64) -> Option<u64> {
        self.mapping_from(address).map(|it| it.addresses.end).filter(|&end| end > address)
    }

    pub(super) fn code_at(&self, address: u64) -> Option<&Mapping> {
        self.mapping_from(address).filter(|it| it.executable && it.addresses.contains(&address))
    }

    fn image_at(&self, address: u64) -> Option<&Mapping> {
        self.code_at(address).filter(|mapping| mapping.has_image())
    }

    pub(super) fn module_path(&self, address: u64) -> Option<String> {
        self.image_at(address).map(|mapping| mapping.path.clone())
    }

    fn file_offset(&self, address: u64) -> Option<u64> {
        self.image_at(address).map(|it| it.file_offset.wrapping_add(address - it.addresses.start))
    }

    /// How far `address` is from the start of its module, for one that cannot be read.
    pub(super) fn past_base(&self, address: u64) -> Option<u64> {
        address.checked_sub(self.first_part(self.image_at(address)?)?.addresses.start)
    }

    /// The mapping that holds the headers of the same module as `code`.
    fn first_part(&self, code: &Mapping) -> Option<&Mapping> {
        let end = self.mappings.partition_point(|it| it.addresses.start <= code.addresses.start);
        self.mappings[..end].iter().rfind(|part| part.is_same_file(code) && part.file_offset == 0)
    }

    /// `path` as the process sees it, which differs in another mount namespace.
    fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.task.path("root").join(path.strip_prefix("/").unwrap_or(path))
    }

    /// The paths that may lead to a mapping's file.
    fn candidates(&self, code: &Mapping) -> Vec<PathBuf> {
        let std::ops::Range { start, end } = code.addresses;
        // The second serves under `chroot`, and the last needs privileges.
        let by_name = [self.resolve(&code.path), code.path.clone().into()];
        let by_handle = [
            self.task.path("exe"),
            format!("/proc/{}/map_files/{start:x}-{end:x}", self.task.pid).into(),
        ];
        by_name.into_iter().filter(|_| !code.deleted).chain(by_handle).collect()
    }

    /// Rebuilds a file from those parts of it that are loaded: enough to unwind, but not to name.
    fn copy_image(&self, first: &Mapping) -> Option<Image> {
        let from_first = self.mappings.iter().skip_while(|part| *part != first);
        let mut bytes = Vec::new();
        for part in from_first.take(8).filter(|part| part.is_same_file(first)) {
            let end = part.file_offset.checked_add(part.len()).filter(|&end| end <= COPY_LIMIT)?;
            bytes.resize(bytes.len().max(end as usize), 0);
            let into = &mut bytes[part.file_offset as usize..end as usize];
            // The gaps between segments are mapped, but cannot be read.
            let _ = system::read_memory(self.task.tid, part.addresses.start, into);
        }
        Image::new(Bytes::Copied(Arc::new(bytes)))
    }

    /// The separate debug file of the module at `path`, if there is one with its build id.
    fn debug_file(&self, image: &Image, path: &str) -> Option<(PathBuf, Image)> {
        let id = image.build_id()?;
        let digits: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
        let (directory, name) = digits.split_at_checked(2)?;
        let installed = PathBuf::from(format!("/usr/lib/debug/.build-id/{directory}/{name}.debug"));
        let beside = image.section(".gnu_debuglink").and_then(|link| {
            let name = CStr::from_bytes_until_nul(&image.bytes[link]).ok()?;
            Some(Path::new(path).with_file_name(OsStr::from_bytes(name.to_bytes())))
        });
        beside.into_iter().chain([installed]).find_map(|path| {
            let debug = Image::open(&self.resolve(&path))?;
            (debug.build_id() == Some(id)).then_some((path, debug))
        })
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Identity {
    /// A file that is changed in any way becomes another.
    File {
        device: u64,
        inode: u64,
        length: u64,
        changed: (i64, i64),
    },
    Copy {
        inode: u64,
        header: Vec<u8>,
    },
}

impl Identity {
    fn of_file(path: &Path) -> Option<Self> {
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        let changed = (file.ctime(), file.ctime_nsec());
        Some(Self::File { device: file.dev(), inode: file.ino(), length: file.len(), changed })
    }
}

pub(super) struct Module {
    pub image: Image,
    debug_file: Option<(PathBuf, Option<Identity>)>,
    pub symbols: Symbols,
    named: HashMap<Frame, Vec<Frame>>,
}

impl Module {
    fn new(image: Image, space: &AddressSpace, path: &str) -> Self {
        let has_lines = image.section(".debug_info").is_some();
        let debug = if has_lines { None } else { space.debug_file(&image, path) };
        let symbols = Symbols::read(debug.as_ref().map_or(&image, |(_, debug)| debug));
        let debug_file =
            debug.map(|(path, _)| (path.clone(), Identity::of_file(&space.resolve(path))));
        Self { image, debug_file, symbols, named: HashMap::new() }
    }

    /// Whether the debug file is as it was. Reading a mapping of a truncated file is fatal.
    fn is_current(&self, space: &AddressSpace) -> bool {
        self.debug_file
            .as_ref()
            .is_none_or(|(path, was)| Identity::of_file(&space.resolve(path)) == *was)
    }

    pub fn name(&mut self, unnamed: Frame) -> Vec<Frame> {
        if self.named.len() >= NAMED_LIMIT {
            self.named.clear();
        }
        self.named.entry(unnamed).or_insert_with_key(|frame| self.symbols.name(frame)).clone()
    }
}

/// Modules that have been read, shared between processes and inspections.
#[derive(Default)]
pub(in super::super) struct Modules(HashMap<Identity, Module>);

impl Modules {
    /// Keeps the cache bounded. Call it between inspections.
    pub fn trim(&mut self) {
        if self.0.len() > MODULE_LIMIT {
            self.0.clear();
        }
    }

    /// The module whose code is at `address`, and that address as the module's file has it.
    pub(super) fn at(
        &mut self,
        space: &mut AddressSpace,
        address: u64,
    ) -> Option<(&mut Module, u64)> {
        let code = space.image_at(address)?;
        let start = code.addresses.start;
        if !space.identified.contains_key(&start) {
            let identity = self.load(space, code);
            space.identified.insert(start, identity);
        }
        let module = self.0.get_mut(space.identified[&start].as_ref()?)?;
        let offset = module.image.address_of(space.file_offset(address)?)?;
        Some((module, offset))
    }

    fn load(&mut self, space: &AddressSpace, code: &Mapping) -> Option<Identity> {
        let first = space.first_part(code)?;
        // Device and inode numbers in the map differ from those of `stat` on overlay and Btrfs
        // file systems, so a file is recognised by its contents.
        let header: [u8; HEADER_LENGTH] = space.task.memory(first.addresses.start)?;
        let is_it = |image: &Image| image.bytes.starts_with(&header);

        let candidates = if code.inode == 0 { Vec::new() } else { space.candidates(code) };
        for path in candidates {
            let Some(identity) = Identity::of_file(&path) else { continue };
            if let Some(known) = self.0.get(&identity).filter(|known| known.is_current(space)) {
                if is_it(&known.image) {
                    return Some(identity);
                }
            } else if let Some(image) = Image::open(&path).filter(is_it) {
                self.0.insert(identity.clone(), Module::new(image, space, &code.path));
                return Some(identity);
            }
        }

        let identity = Identity::Copy { inode: code.inode, header: header.to_vec() };
        if !self.0.get(&identity).is_some_and(|known| known.is_current(space)) {
            let image = space.copy_image(first)?;
            self.0.insert(identity.clone(), Module::new(image, space, &code.path));
        }
        Some(identity)
    }
}
