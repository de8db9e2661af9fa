#!/usr/bin/env bash
# Drives a server through an official MCP SDK. Exits with 0 only if every assertion holds.
#
# The server is TOOLYARD_URL, with TOOLYARD_TOKEN if it needs one. If TOOLYARD_STDIO is set, it is
# `$TOOLYARD_STDIO stdio` instead, started with this environment.
set -euo pipefail

usage() {
    echo "usage: run.sh DIR python|typescript|typescript2 task|schemas" >&2
    exit 2
}

[[ $# == 3 && ($3 == task || $3 == schemas) ]] || usage
: "${TOOLYARD_STDIO:-${TOOLYARD_URL:?set it or TOOLYARD_STDIO}}"
start=$(dirname "${BASH_SOURCE[0]}")/start.sh

case $2 in
python) exec "$start" "$1" client.py "$3" ;;
typescript | typescript2) exec "$start" "$1" client.ts "$2" "$3" ;;
*) usage ;;
esac
