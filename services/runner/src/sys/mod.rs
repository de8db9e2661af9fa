//! Operating-system calls. This is the Linux implementation.

mod confine;
mod files;
mod memory;
mod pod;
mod privileges;
mod processes;

pub use self::confine::*;
pub use self::files::*;
pub use self::memory::*;
pub use self::pod::*;
pub use self::privileges::*;
pub use self::processes::*;
