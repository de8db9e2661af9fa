#!/usr/bin/env bash
# Runs a command that can boot VMs. TOOLYARD_E2E_VM_IMAGES has the shipped base image, which the Toolyard under test has
# built, and TOOLYARD_E2E_VM_RUNNER is a release build of the runner, since an emulated guest is slow enough already.
#
# Usage: vms.sh TOOLYARD COMMAND...
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# shellcheck source=deploy/prerequisites.sh
source "$root/deploy/prerequisites.sh"
install_missing qemu-system-x86_64:qemu-system-x86 mmdebstrap:mmdebstrap sqfstar:squashfs-tools mke2fs:e2fsprogs \
  ip:iproute2 /usr/bin/python3:python3 busybox:busybox-static cpio:cpio

"$root/deploy/build-runner.sh" --release
export TOOLYARD_E2E_VM_RUNNER=${CARGO_TARGET_DIR:-$root/target}/release/toolyard-runner
export TOOLYARD_E2E_VM_IMAGES=${XDG_CACHE_HOME:-$HOME/.cache}/toolyard/vm-images

stamp=$(cat "$root/deploy/images/vm-guest.sh" "$root"/services/executor/src/backend/vm/recipe.rs | sha256sum)
if [ "$(cat "$TOOLYARD_E2E_VM_IMAGES/.stamp" 2> /dev/null)" != "$stamp" ]; then
  echo "Making the VM image; this takes a few minutes, once" >&2
  rm -rf "$TOOLYARD_E2E_VM_IMAGES"
  script=$(mktemp)
  echo 'echo by the script > /etc/made' > "$script"
  TOOLYARD_LOG=error TOOLYARD_VM_IMAGES=$TOOLYARD_E2E_VM_IMAGES "$1" vm image build --include hello --script "$script" >&2
  rm "$script"
  echo "$stamp" > "$TOOLYARD_E2E_VM_IMAGES/.stamp"
fi
exec "${@:2}"
