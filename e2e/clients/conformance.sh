#!/usr/bin/env bash
# Runs the MCP conformance suite against a server with MCP_AUTH_MODE=none, for both eras of the protocol.
# Every check must pass, or be listed with its reason in not-applicable.toml.
set -euo pipefail

: "${2:?usage: conformance.sh DIR URL}"
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

exec "$dir/venv/bin/python" -I -B -u "$here/conformance.py" "$2" "$dir/bin/node" "$dir/node/node_modules/.bin/conformance"
