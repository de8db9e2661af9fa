#!/usr/bin/env bash
# Installs what is missing, builds Toolyard and tests it.
#
#   e2e/test.sh              the tiers that need no root, browser or container engine
#   e2e/test.sh --all        every tier
#   e2e/test.sh TIER...      those tiers
#
# What follows `--` goes to the test binary in place of the tier's own selection: e2e/test.sh host -- suite::edits
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$root"
# shellcheck source=deploy/prerequisites.sh
source deploy/prerequisites.sh

plain_tiers=(unit host)
all_tiers=("${plain_tiers[@]}" faults identity containers podman compose kubernetes vm research delegation bridge desktop console operations)

tiers=()
selection=()
while [ $# -gt 0 ]; do
  case $1 in
    --all) tiers+=("${all_tiers[@]}") ;;
    --) selection=("${@:2}") && break ;;
    *)
      if [[ " ${all_tiers[*]} " != *" $1 "* ]]; then
        echo "There is no tier '$1'. The tiers are: ${all_tiers[*]}" >&2
        exit 2
      fi
      tiers+=("$1")
      ;;
  esac
  shift
done
[ ${#tiers[@]} -gt 0 ] || tiers=("${plain_tiers[@]}")
is_full_run=false
[ "${tiers[*]}" != "${all_tiers[*]}" ] || [ ${#selection[@]} != 0 ] || is_full_run=true

install_prerequisites
install_missing python3:python3 venv:python3-venv npm:npm
export TOOLYARD_E2E_ROOT=$root
export TOOLYARD_E2E_CLIENTS=${XDG_CACHE_HOME:-$HOME/.cache}/toolyard/clients
export TOOLYARD_E2E_NO_FSYNC=1
target=${CARGO_TARGET_DIR:-$root/target}

rig=()
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
export TOOLYARD_E2E_SUCCESSES=$scratch/successes
mkdir "$TOOLYARD_E2E_SUCCESSES"
# Most of a black-box test's time is spent waiting, so more of them run at once than there are cores.
at_once=$(($(nproc) * 2 + 1))
black_box() {
  local output=$scratch/$tier
  [ ${#selection[@]} = 0 ] || set -- "${selection[@]}"
  cargo build --locked --workspace --bin toolyard
  cargo test --locked --workspace --test e2e --no-run
  if ! "${rig[@]}" cargo test --offline --workspace --test e2e -- --test-threads "$at_once" "$@" | tee "$output"; then
    # A failing test prints its servers' logs after the cause.
    grep -A 4 'panicked at' "$output" | cut -c 1-600
    exit 1
  fi
}

# A full run needs the release build for its guests, and is spared a second one.
build_runner() {
  if $is_full_run; then
    deploy/build-runner.sh --release
    cmp -s "$target"/{release,debug}/toolyard-runner || install "$target/release/toolyard-runner" "$target/debug"
  else
    deploy/build-runner.sh
  fi
}

# $1 is the engine.
with_engine() {
  local rig=("${rig[@]}" e2e/rig/engines.sh env "TOOLYARD_E2E_BACKEND=$1")
  e2e/clients/install.sh "$TOOLYARD_E2E_CLIENTS"
  install_missing openssl:openssl chromium:chromium
  build_runner
  black_box "${@:2}"
}

with_s3() {
  local programs=${XDG_CACHE_HOME:-$HOME/.cache}/toolyard/s3
  [ -x "$programs/bin/rclone" ] || micromamba create --quiet --yes --prefix "$programs" --channel conda-forge rclone
  TOOLYARD_E2E_RCLONE=$programs/bin/rclone "$@"
}

with_desktop() {
  local rig=(e2e/rig/no-way-out.sh)
  e2e/clients/install.sh "$TOOLYARD_E2E_CLIENTS"
  install_missing ip:iproute2 chromium:chromium Xvfb:xvfb xterm:xterm xev:x11-utils openbox:openbox sway:sway grim:grim
  black_box "$@"
}

with_agents() {
  local rig=(e2e/rig/engines.sh e2e/rig/agents.sh run env TOOLYARD_E2E_BACKEND=docker) at_once
  at_once=$(($(nproc) + 1))
  e2e/rig/agents.sh fetch
  e2e/clients/install.sh "$TOOLYARD_E2E_CLIENTS"
  install_missing chromium:chromium
  build_runner
  black_box "$@"
}

with_cluster() {
  local rig=(e2e/rig/cluster.sh env TOOLYARD_E2E_BACKEND=kubernetes)
  e2e/clients/install.sh "$TOOLYARD_E2E_CLIENTS"
  install_missing openssl:openssl
  build_runner
  black_box "$@"
}

with_guests() {
  local rig=(e2e/rig/vms.sh "$target/debug/toolyard")
  "$@"
}

# An emulated guest keeps a core busy.
in_guests() {
  local rig=("${rig[@]}" e2e/rig/no-way-out.sh env TOOLYARD_E2E_BACKEND=vm) at_once
  at_once=$(nproc)
  e2e/clients/install.sh "$TOOLYARD_E2E_CLIENTS"
  install_missing openssl:openssl
  black_box "$@"
}

with_pages() {
  local rig=(e2e/rig/no-way-out.sh)
  export TOOLYARD_E2E_DOCUMENTS=${XDG_CACHE_HOME:-$HOME/.cache}/toolyard/documents
  install_missing ip:iproute2
  e2e/rig/documents.sh "$TOOLYARD_E2E_DOCUMENTS"
  black_box "$@"
}

with_bundles() {
  local rig=(e2e/rig/bundles.sh) at_once
  at_once=$(($(nproc) + 1))
  e2e/clients/install.sh "$TOOLYARD_E2E_CLIENTS"
  install_missing openssl:openssl strace:strace systemd-analyze:systemd
  black_box "$@"
}

on_every_back_end=(terminals::a_shell links::a_file_goes links::a_port snapshots::a_restore_gives)

run_tier() {
  local tier=$1
  echo "== $tier"
  case $tier in
    unit) cargo test --locked --workspace --lib --bin toolyard -- "${selection[@]}" ;;
    host)
      e2e/clients/install.sh "$TOOLYARD_E2E_CLIENTS"
      install_missing openssl:openssl nano:nano
      black_box suite:: host::
      ;;
    faults) black_box faults:: --show-output ;;
    identity | console)
      e2e/clients/install.sh "$TOOLYARD_E2E_CLIENTS"
      install_missing openssl:openssl chromium:chromium
      black_box "$tier::"
      ;;
    containers) with_s3 with_engine docker suite:: sandbox:: containers:: ;;
    podman)
      with_engine podman sandbox:: suite::commands suite::edits suite::workspaces containers::lifecycle \
        "${on_every_back_end[@]}" --skip outlasts
      ;;
    compose) with_guests with_engine docker compose:: ;;
    kubernetes)
      with_cluster kubernetes:: sandbox:: suite::commands suite::workspaces suite::writing suite::sdks::each_sdk_finishes \
        "${on_every_back_end[@]}" --skip kubernetes::release
      # Alone, since it allows no call to be refused, and the others overload a small machine.
      [ ${#selection[@]} != 0 ] || with_cluster kubernetes::release
      ;;
    vm)
      with_guests in_guests vm:: suite::sdks::each_sdk_finishes suite::writing::a_write ends_every_descendant output_and_exit_code \
        a_read_only_command a_stray_process thousands_of_files a_tree_comes_back a_task_is_delegated "${on_every_back_end[@]}" --skip containers::
      ;;
    research) with_pages research:: --show-output ;;
    delegation) with_agents delegation:: ;;
    bridge) with_guests with_engine docker bridge:: ;;
    desktop) with_desktop desktop:: ;;
    operations) with_bundles operations:: ;;
  esac
}

if ! $is_full_run; then
  for tier in "${tiers[@]}"; do run_tier "$tier"; done
  exit
fi

for tier in "${tiers[@]}"; do
  case $tier in
    faults | identity | console) ;;
    compose)
      # It is one long test that mostly waits. A pipeline runs others beside it, and unlike `&` leaves SIGINT alone.
      for other in faults identity console; do run_tier "$other"; done >&2 | run_tier compose
      ;;
    *) run_tier "$tier" ;;
  esac
done

echo "== every tool has succeeded"
# Another test holds this file to the server's list.
grep -o '"tool": "[a-z_]*' e2e/clients/examples.json | cut -d '"' -f 4 | sort -u > "$scratch/tools"
find "$TOOLYARD_E2E_SUCCESSES" -type f -printf '%f\n' | sort | diff "$scratch/tools" -
