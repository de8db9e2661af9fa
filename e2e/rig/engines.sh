#!/usr/bin/env bash
# Runs a command beside a Docker and a Podman of its own, in a network namespace with no way out.
#
# TOOLYARD_E2E_DOCKER and TOOLYARD_E2E_PODMAN are the engines' addresses. For N from 1 to 250, the names git.N.test,
# packages.N.test and other.N.test are 127.0.1.N, so that each test can serve the usual ports.
set -euo pipefail
if [ "${1:-}" != --in-namespace ]; then
  "$(dirname "${BASH_SOURCE[0]}")/images.sh"
  exec unshare --net --mount "$0" --in-namespace "$@"
fi
shift
# shellcheck source=e2e/rig/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

ip link set lo up
{
  echo "127.0.0.1 localhost $(hostname)"
  for n in $(seq 250); do echo "127.0.1.$n git.$n.test packages.$n.test other.$n.test"; done
} > "$run/hosts"
echo 'nameserver 127.0.0.1' > "$run/resolv.conf"
mount --bind "$run/hosts" /etc/hosts
mount --bind "$run/resolv.conf" /etc/resolv.conf

start_docker --iptables=true
start_daemon podman "${podman[@]}" system service --time 0 "unix://$run/podman.sock"
await_daemon podman docker --host "unix://$run/podman.sock" version
export TOOLYARD_E2E_DOCKER=$DOCKER_HOST TOOLYARD_E2E_PODMAN=unix://$run/podman.sock TOOLYARD_E2E_APT=$store/apt

status=0
"$@" 8>&- || status=$?
"${podman[@]}" rm --all --force --time 0 > /dev/null
"${podman[@]}" volume rm --all > /dev/null
docker ps -aq | xargs -r docker rm -fv > /dev/null
exit "$status"
