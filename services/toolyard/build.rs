fn main() {
    // The migrations are embedded, and the macro that does it cannot watch a folder.
    println!("cargo::rerun-if-changed=../../migrations");
}
