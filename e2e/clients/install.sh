#!/usr/bin/env bash
# Installs the official MCP SDKs, the conformance suite and the linters into a cache folder.
# Usage: install.sh DIR
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
mkdir -p "${1:?usage: install.sh DIR}"
dir=$(cd "$1" && pwd)

# Tests that run in parallel may all call this.
exec 9>"$dir/install.lock"
flock 9

# The conformance suite needs Node 22, and running TypeScript without a build needs 22.18.
is_recent_node() {
    "$1" -e 'const [major, minor] = process.versions.node.split(".").map(Number);
        process.exit(major > 22 || (major === 22 && minor >= 18) ? 0 : 1)' 2>/dev/null
}

install_node() {
    local node
    is_recent_node "$dir/bin/node" && return
    rm -rf "${dir:?}/bin/node" "$dir/runtime"
    if is_recent_node node; then
        node=$(node -p process.execPath)
    elif command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --root-prefix "$dir/mamba" --prefix "$dir/runtime" \
            --channel conda-forge 'nodejs>=22.18,<23'
        node=$dir/runtime/bin/node
    else
        # The package links its executable in an install script, which this avoids.
        local package
        package=node-$(node -p 'process.platform + "-" + process.arch')
        npm install --silent --ignore-scripts --prefix "$dir/runtime" "$package@22"
        node=$dir/runtime/node_modules/$package/bin/node
    fi
    mkdir -p "$dir/bin"
    ln -s "$node" "$dir/bin/node"
    is_recent_node "$dir/bin/node"
}

# A stamp is written last, so an interrupted install is done again.
install_venv() {
    local stamp
    # A venv's scripts hold its path, so one that was moved is of no use.
    stamp=$({ echo "$dir"; cat "$here/requirements.txt"; } | sha256sum)
    [[ -x $dir/venv/bin/python && $(cat "$dir/venv/stamp" 2>/dev/null) == "$stamp" ]] && return
    python3 -m venv --clear "$dir/venv"
    "$dir/venv/bin/pip" install --quiet --disable-pip-version-check -r "$here/requirements.txt"
    echo "$stamp" >"$dir/venv/stamp"
}

install_packages() {
    local stamp files=("$here/package.json" "$here/package-lock.json" "$here/.npmrc")
    stamp=$(cat "${files[@]}" | sha256sum)
    [[ $(cat "$dir/node/stamp" 2>/dev/null) == "$stamp" ]] && return
    rm -rf "${dir:?}/node"
    mkdir "$dir/node"
    cp "${files[@]}" "$dir/node"
    (cd "$dir/node" && PATH=$dir/bin:$dir/runtime/bin:$PATH npm ci --loglevel=error --ignore-scripts)
    echo "$stamp" >"$dir/node/stamp"
}

install_node
install_venv
install_packages
