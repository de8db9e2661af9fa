# shellcheck shell=bash
# Sourced by the scripts beside it, whose first argument is the folder that install.sh filled.

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ ! -f $1/node/stamp || ! -f $1/venv/stamp ]]; then
    echo "The clients are not installed. Run: $here/install.sh $1" >&2
    exit 2
fi
dir=$(cd "$1" && pwd)

# Node looks for packages above the source file, so the sources are copied beside node_modules.
# The copy is named by its content and appears by a rename, so parallel runs can share it.
stage_typescript() {
    local files=("$here"/*.ts "$here/tsconfig.json" "$here/examples.json") staged draft
    staged=$dir/node/src-$(cat "${files[@]}" | sha256sum | cut -c1-16)
    if [[ ! -d $staged ]]; then
        draft=$(mktemp -d "$dir/node/draft-XXXXXX") || return
        cp "${files[@]}" "$draft" && chmod 755 "$draft" || return
        mv -T "$draft" "$staged" 2>/dev/null || rm -r "$draft"
    fi
    echo "$staged"
}
