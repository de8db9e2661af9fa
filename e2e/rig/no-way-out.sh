#!/usr/bin/env bash
# Runs a command in network and mount namespaces of its own, with only loopback.
#
# For N from 1 to 250, the names git.N.test, packages.N.test and other.N.test are 127.0.1.N, so that each test can serve
# the usual ports.
set -euo pipefail
[ "${1:-}" = --in-namespace ] || exec unshare --net --mount "$0" --in-namespace "$@"
shift

PATH=$PATH:/usr/sbin:/sbin ip link set lo up
files=$(mktemp -d)
{
  echo "127.0.0.1 localhost $(hostname)"
  for n in $(seq 250); do echo "127.0.1.$n git.$n.test packages.$n.test other.$n.test"; done
} > "$files/hosts"
echo 'nameserver 127.0.0.1' > "$files/resolv.conf"
mount --bind "$files/hosts" /etc/hosts
mount --bind "$files/resolv.conf" /etc/resolv.conf
# So that guests are emulated on every machine, unless TOOLYARD_E2E_KVM is set.
[ ! -e /dev/kvm ] || [ -n "${TOOLYARD_E2E_KVM:-}" ] || mount --bind /dev/null /dev/kvm
trap 'rm -r "$files"' EXIT
TOOLYARD_E2E_NO_WAY_OUT=1 "$@"
