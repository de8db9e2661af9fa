#!/usr/bin/env bash
# Builds the last stage of the shipped VM worker's Dockerfile, with what vms.sh has made in place of its earlier ones.
# Usage: vm-worker-image.sh TAG TOOLYARD
set -euo pipefail
context=$(mktemp -d)
trap 'rm -r "$context"' EXIT
mkdir "$context/built"
strip -o "$context/built/toolyard" "$2"
install "$TOOLYARD_E2E_VM_RUNNER" "$context/built/toolyard-runner"
cp -r "$TOOLYARD_E2E_VM_IMAGES" "$context/images"
{
  echo 'FROM toolyard-test/qemu'
  sed '1,/^FROM qemu$/d; s|^COPY --from=build /|COPY |' "$(dirname "${BASH_SOURCE[0]}")/../../deploy/images/vm-worker.Dockerfile"
} > "$context/Dockerfile"
said=$(docker build --network none --tag "$1" "$context" 2>&1) || { echo "$said" >&2 && exit 1; }
docker image prune --force > /dev/null
