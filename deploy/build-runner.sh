#!/usr/bin/env bash
# Builds the static runner that goes into containers, and puts it beside the `toolyard` of the same profile.
# Usage: build-runner.sh [--release]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
target=${CARGO_TARGET_DIR:-$root/target}
built=$target/debug
[ "${1:-}" != --release ] || built=$target/release

# Only the last step is told to link statically, so the libraries that are built already serve.
cargo rustc --manifest-path "$root/Cargo.toml" --target-dir "$target" --locked "$@" --package toolyard-runner \
  --example toolyard-runner -- -C target-feature=+crt-static -C strip=symbols
cmp -s "$built/examples/toolyard-runner" "$built/toolyard-runner" || install "$built/examples/toolyard-runner" "$built"
