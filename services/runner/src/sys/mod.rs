//! Operating-system calls. This is the Linux implementation.

mod confine;
mod files;
mod processes;

pub use self::confine::*;
pub use self::files::*;
pub use self::processes::*;
