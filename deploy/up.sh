#!/usr/bin/env bash
# Installs what is missing, builds Toolyard and serves it. Settings come from the environment, and from .env in
# the folder that this is run from.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=deploy/prerequisites.sh
source "$root/deploy/prerequisites.sh"

install_prerequisites
target=${CARGO_TARGET_DIR:-$root/target}
# The whole workspace, so that one set of dependency features serves this, the tests and the benchmarks.
cargo build --manifest-path "$root/Cargo.toml" --target-dir "$target" --locked --release --workspace --bin toolyard
if have docker || have podman || have qemu-system-x86_64; then
  CARGO_TARGET_DIR=$target "$root/deploy/build-runner.sh" --release
fi
exec "$target/release/toolyard" serve
