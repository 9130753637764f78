//! A process's memory map.

use std::ops::Range;

use super::procfs::hexadecimal;

/// One line of `/proc/PID/maps`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Mapping {
    pub addresses: Range<u64>,
    pub executable: bool,
    pub file_offset: u64,
    pub inode: u64,
    /// A file's path, a name such as `[vdso]`, or nothing.
    pub path: String,
    /// The file has been removed or replaced, so `path` no longer leads to it.
    pub deleted: bool,
}

impl Mapping {
    pub fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let addresses = hexadecimal(start)?..hexadecimal(end)?;
        let executable = fields.next()?.contains('x');
        let file_offset = hexadecimal(fields.next()?)?;
        let inode = fields.nth(1)?.parse().ok()?;
        let label = fields.next().unwrap_or("").trim_start();
        let path = label.strip_suffix(" (deleted)").unwrap_or(label).to_owned();
        let deleted = path.len() < label.len();
        let mapping = Self { addresses, executable, file_offset, inode, path, deleted };
        (!mapping.addresses.is_empty()).then_some(mapping)
    }

    pub fn len(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }

    /// Whether this may be part of an executable or library, as opposed to generated code or data.
    pub fn has_image(&self) -> bool {
        self.inode != 0 || self.path == "[vdso]"
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        self.inode == other.inode && self.path == other.path
    }
}

#[cfg(test)]
mod tests {
    use super::super::garbage;
    use super::*;

    const LINE: &str = "55d0a000-55d0c000 r-xp 00002000 fe:01 1311     /opt/my app/run (deleted)";

    #[test]
    fn reads_a_deleted_file_with_a_space_in_its_path() {
        let expected = Mapping {
            addresses: 0x55d0a000..0x55d0c000,
            executable: true,
            file_offset: 0x2000,
            inode: 1311,
            path: "/opt/my app/run".to_owned(),
            deleted: true,
        };
        assert_eq!(Mapping::parse(LINE), Some(expected));
        assert!(!Mapping::parse("7f00-8f00 rwxp 00000000 00:00 0 ").unwrap().has_image());
    }

    #[test]
    fn seeded_damage_to_lines_is_read_or_refused() {
        garbage::assert_survives_text(LINE, |line| {
            Mapping::parse(line).inspect(|mapping| assert!(mapping.len() > 0)).is_some()
        });
    }
}
