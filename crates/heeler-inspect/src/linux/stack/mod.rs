//! From a copied stack to named frames.

mod code;
mod image;
mod modules;
mod symbols;
mod trim;
mod unwind;

use gimli::X86_64;

pub(super) use self::modules::{AddressSpace, Modules};
pub(super) use self::trim::without_start_up;
use super::capture::Snapshot;
use crate::Frame;
use crate::frame::Stack;

impl Modules {
    pub fn stack(&mut self, space: &mut AddressSpace, snapshot: &Snapshot) -> Stack {
        let is_mapped = |space: &AddressSpace| {
            snapshot.registers.get(X86_64::RA).is_some_and(|it| space.code_at(it).is_some())
        };
        // The map was read before the stack was, and a library may have come or gone.
        if !is_mapped(space) {
            match AddressSpace::read(space.task).ok().filter(is_mapped) {
                Some(fresh) => *space = fresh,
                None => return Stack::missing("the code that the thread was in has been unloaded"),
            }
        }
        let walk = unwind::walk(self, space, snapshot);
        let mut frames = Vec::new();
        for address in walk.addresses {
            let path = space.module_path(address);
            match self.at(space, address) {
                Some((module, offset)) => frames.extend(module.name(unnamed(path, offset))),
                None => frames.push(unnamed(path, space.past_base(address).unwrap_or(address))),
            }
        }
        Stack { frames, partial_stack: !walk.complete, no_stack: None }
    }
}

fn unnamed(module: Option<String>, offset: u64) -> Frame {
    Frame { function: None, same_code: Vec::new(), file: None, line: None, module, offset }
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::sync::Arc;

    use super::super::garbage;
    use super::super::procfs::Task;
    use super::super::system::{self, Bytes};
    use super::image::Image;
    use super::symbols::Symbols;
    use super::*;

    #[test]
    fn seeded_damage_to_a_stack_is_walked_or_cut_short() {
        let (task, mut modules) = (Task::own(system::current_thread()), Modules::default());
        let mut space = AddressSpace::read(task).unwrap();
        let whole = Snapshot::of_caller(task, &space, 0).unwrap();
        // Without `rbp`, as for a sleeping thread, the walk reads code too.
        let mut registers = whole.registers;
        registers.set(X86_64::RBP, None);
        garbage::assert_survives(&whole.stack, 300, |stack| {
            let snapshot = Snapshot { registers, stack: stack.to_vec(), boundary: 0 };
            !without_start_up(modules.stack(&mut space, &snapshot)).partial_stack
        });
    }

    #[test]
    fn seeded_damage_to_a_library_is_read_or_refused() {
        const SOURCE: &str = "static inline int twice(int n) { return n * 2; }
            int outer(int n, int (*next)(int)) { return next(twice(n)) + 1; }";
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("it.c"), SOURCE).unwrap();
        let flags = "-g -O1 -shared -nostdlib -Wl,-z,noseparate-code,--build-id it.c -o it.so";
        let mut compile = Command::new("cc");
        assert!(compile.args(flags.split(' ')).current_dir(&directory).status().unwrap().success());

        let library = std::fs::read(directory.path().join("it.so")).unwrap();
        garbage::assert_survives(&library, 2_000, |bytes| {
            let Some(image) = Image::new(Bytes::Copied(Arc::new(bytes.to_vec()))) else {
                return false;
            };
            let symbols = Symbols::read(&image);
            image.build_id();
            symbols.extents().into_iter().take(4).any(|(start, length)| {
                let middle = start.wrapping_add(length / 2);
                image.address_of(middle);
                image.code(start, length).and_then(|code| code::depth_at(code, code.len() / 2));
                image
                    .unwind_entry(middle)
                    .and_then(|entry| entry.row(&mut Default::default(), middle));
                symbols.name(&unnamed(None, middle))[0].line.is_some()
            })
        });
    }
}
