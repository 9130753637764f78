//! An ELF executable or library. Addresses here are the file's own, before it is relocated.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use gimli::{BaseAddresses, EhFrame, EhFrameHdr, EndianSlice};
use gimli::{UnwindContext, UnwindSection, UnwindTableRow};
use object::LittleEndian as Le;
use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, SectionTable};

use super::super::system::Bytes;

pub(super) type Slice<'a> = EndianSlice<'a, gimli::LittleEndian>;

/// How to unwind one function.
pub(super) struct UnwindEntry<'a> {
    pub section: EhFrame<Slice<'a>>,
    pub bases: BaseAddresses,
    pub function: gimli::FrameDescriptionEntry<Slice<'a>>,
}

impl UnwindEntry<'_> {
    /// The rules that hold at `address`.
    pub fn row(
        &self,
        context: &mut UnwindContext<usize>,
        address: u64,
    ) -> Option<UnwindTableRow<usize>> {
        let Self { section, bases, function } = self;
        function.unwind_info_for_address(section, bases, context, address).ok().cloned()
    }
}

pub(super) struct Image {
    pub bytes: Bytes,
}

impl Image {
    pub fn new(bytes: Bytes) -> Option<Self> {
        let image = Self { bytes };
        image.header().is_some().then_some(image)
    }

    pub fn open(path: &Path) -> Option<Self> {
        // The inspected program chooses these paths, and opening a device or a FIFO has effects.
        fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
        Self::new(Bytes::map(&file).ok()?)
    }

    fn header(&self) -> Option<&FileHeader64<Le>> {
        FileHeader64::parse(&*self.bytes).ok()
    }

    fn segments(&self) -> impl Iterator<Item = &ProgramHeader64<Le>> {
        self.header()
            .and_then(|header| header.program_headers(Le, &*self.bytes).ok())
            .into_iter()
            .flatten()
    }

    fn loaded_segments(&self) -> impl Iterator<Item = &ProgramHeader64<Le>> {
        self.segments().filter(|segment| segment.p_type(Le) == elf::PT_LOAD)
    }

    /// An image that was copied from memory has none.
    pub fn sections(&self) -> Option<SectionTable<'_, FileHeader64<Le>>> {
        self.header()?.sections(Le, &*self.bytes).ok()
    }

    fn section_header(&self, name: &str) -> Option<&SectionHeader64<Le>> {
        Some(self.sections()?.section_by_name(Le, name.as_bytes())?.1)
    }

    /// Where in [`bytes`](Self::bytes) a section is, unless it is compressed.
    pub fn section(&self, name: &str) -> Option<Range<usize>> {
        let header = self.section_header(name)?;
        let (start, length) = header.file_range(Le)?;
        let range = start as usize..start.checked_add(length)? as usize;
        let plain = matches!(header.compression(Le, &*self.bytes), Ok(None));
        (plain && range.end <= self.bytes.len()).then_some(range)
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        let section = self.section_header(".note.gnu.build-id")?;
        Some(section.notes(Le, &*self.bytes).ok()??.next().ok()??.desc())
    }

    /// The address at which the byte at `file_offset` is loaded.
    pub fn address_of(&self, file_offset: u64) -> Option<u64> {
        self.loaded_segments().find_map(|segment| {
            let within = file_offset.checked_sub(segment.p_offset(Le))?;
            (within < segment.p_filesz(Le)).then(|| segment.p_vaddr(Le).wrapping_add(within))
        })
    }

    pub fn code(&self, start: u64, length: u64) -> Option<&[u8]> {
        self.bytes_from(start)?.get(..length as usize)
    }

    /// The bytes from `address` to the end of its segment.
    fn bytes_from(&self, address: u64) -> Option<&[u8]> {
        self.loaded_segments().find_map(|segment| {
            let within = address.checked_sub(segment.p_vaddr(Le))? as usize;
            segment.data(Le, &*self.bytes).ok()?.get(within..).filter(|rest| !rest.is_empty())
        })
    }

    pub fn unwind_entry(&self, address: u64) -> Option<UnwindEntry<'_>> {
        let section_at = |start| Some(EhFrame::new(self.bytes_from(start)?, gimli::LittleEndian));
        let index = self.segments().find(|segment| segment.p_type(Le) == elf::PT_GNU_EH_FRAME);
        let Some(index) = index.map(|segment| segment.p_vaddr(Le)) else {
            // Statically linked programs often have no index.
            let start = self.section_header(".eh_frame")?.sh_addr(Le);
            let (section, bases) =
                (section_at(start)?, BaseAddresses::default().set_eh_frame(start));
            let function =
                section.fde_for_address(&bases, address, EhFrame::cie_from_offset).ok()?;
            return Some(UnwindEntry { section, bases, function });
        };
        let bases = BaseAddresses::default().set_eh_frame_hdr(index);
        let index = EhFrameHdr::new(self.bytes_from(index)?, gimli::LittleEndian);
        let index = index.parse(&bases, 8).ok()?;
        let start = index.eh_frame_ptr().direct().ok()?;
        let (section, bases) = (section_at(start)?, bases.set_eh_frame(start));
        let function =
            index.table()?.fde_for_address(&section, &bases, address, EhFrame::cie_from_offset);
        Some(UnwindEntry { function: function.ok()?, section, bases })
    }
}
