#!/usr/bin/env bash
# Runs one of the programs here with the installed packages. Usage: start.sh DIR PROGRAM [ARGUMENT...]
set -euo pipefail

: "${2:?usage: start.sh DIR PROGRAM [ARGUMENT...]}"
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

case $2 in
# -I: an inherited PYTHONOPTIMIZE would turn the assertions off.
*.py) exec "$dir/venv/bin/python" -I -B -u "$here/$2" "${@:3}" ;;
*.ts) exec "$dir/bin/node" --disable-warning=ExperimentalWarning "$(stage_typescript)/$2" "${@:3}" ;;
*) exec "$dir/bin/node" "$dir/node/node_modules/.bin/$2" "${@:3}" ;;
esac
