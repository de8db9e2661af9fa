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
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

case $2 in
python)
    # -I: an inherited PYTHONOPTIMIZE would turn the assertions off.
    exec "$dir/venv/bin/python" -I -B -u "$here/client.py" "$3"
    ;;
typescript | typescript2)
    staged=$(stage_typescript)
    exec "$dir/bin/node" --disable-warning=ExperimentalWarning "$staged/client.ts" "$2" "$3"
    ;;
*) usage ;;
esac
