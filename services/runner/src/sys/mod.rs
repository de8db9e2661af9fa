//! Operating-system calls. This is the Linux implementation.

mod confine;
mod files;
mod guest;
mod memory;
mod pod;
mod port;
mod privileges;
mod processes;
mod terminal;
mod trees;

pub use self::confine::*;
pub use self::files::*;
pub use self::guest::*;
pub use self::memory::*;
pub use self::pod::*;
pub use self::port::*;
pub use self::privileges::*;
pub use self::processes::*;
pub use self::terminal::*;
pub use self::trees::*;
