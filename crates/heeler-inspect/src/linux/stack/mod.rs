//! From a copied stack to named frames.

mod code;
mod image;
mod modules;
mod symbols;
mod trim;
mod unwind;

pub(super) use self::modules::{AddressSpace, Modules};
pub(super) use self::trim::without_start_up;
use super::capture::Snapshot;
use crate::Frame;
use crate::frame::Stack;

impl Modules {
    pub fn stack(&mut self, space: &mut AddressSpace, snapshot: &Snapshot) -> Stack {
        let walk = unwind::walk(self, space, snapshot);
        let mut frames = Vec::new();
        for address in walk.addresses {
            let path = space.module_path(address);
            let unnamed = |offset| Frame::unnamed(path, offset);
            match self.at(space, address) {
                Some((module, offset)) => frames.extend(module.name(unnamed(offset))),
                None => frames.push(unnamed(space.file_offset(address).unwrap_or(address))),
            }
        }
        Stack { frames, partial_stack: !walk.complete, no_stack: None }
    }
}
