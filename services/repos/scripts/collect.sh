# shellcheck shell=sh
# In a sandbox, after its agent. Takes the checkout, the base commit, the object format, a mark, the most bytes of a
# file, lines for .gitignore, and the submodules. With FROM_SCRATCH it reads a pack of the base.
# Prints a raw diff, a NUL, and then the new contents as `git cat-file --batch` does, the smallest first.
read_no_configuration
folder=$1 base=$2 format=$3 mark=$4 max_bytes=$5 excludes=$6
shift 6
own=$HOME/.toolyard-task
if [ -n "${FROM_SCRATCH:-}" ]; then GIT_DIR=$(mktemp -d); else GIT_DIR=$(mktemp -d "$own/git.XXXXXX"); fi
export GIT_DIR
git init --quiet --bare --template= --object-format="$format"
mkdir -p "$GIT_DIR/info" "$folder"
printf '%s\n' "$excludes" > "$GIT_DIR/info/exclude"
chmod u+rwx "$folder"
cd "$folder" || exit
export GIT_WORK_TREE="$PWD"
if [ -n "${FROM_SCRATCH:-}" ]; then
  git index-pack --stdin > /dev/null
  git read-tree "$base"
else
  echo "$own/objects" > "$GIT_DIR/objects/info/alternates"
  [ -f "$own/index" ]
  cp -p "$own/index" "$GIT_DIR/index"
fi
if [ -e "$own/checked-out" ]; then since=$own/checked-out; else since=/bin/sh; fi

# A mark stands in for a nested repository's .git and for a file that is too large, unless git ignores the place.
# shellcheck disable=SC2016
find . -path ./.git -prune \
  -o -name .git -prune -exec sh -c ': > "${1%.git}$0"; chmod -R u+rwX "$1"; rm -rf "$1"' "$mark" {} \; \
  -o -type d ! -perm -700 -user "$(id -u)" -exec chmod u+rwx {} \; \
  -o -type f -size "+${max_bytes}c" -newer "$since" -exec sh -c 'rm -f "$1" && printf %s "$0" > "$1"' "$mark" {} \; \
  -o -type f ! -perm -400 -exec chmod u+r {} \; 2> /dev/null || true

# Without its entry, git shows what was written in a submodule's folder.
[ $# = 0 ] || git update-index --force-remove -- "$@"
git update-index -q --ignore-missing --refresh > /dev/null || true
git -c core.looseCompression=0 -c core.safecrlf=false add --all --ignore-errors 2> "$GIT_DIR/errors" || [ $? = 1 ] ||
  { cat "$GIT_DIR/errors" >&2 && exit 1; }
git diff-index --cached --raw --no-renames "$base" -- > "$GIT_DIR/changes"
git diff-index --cached --raw --no-renames -z "$base" --
printf '\0'
cut -f 1 "$GIT_DIR/changes" | grep -E '^:[0-9]+ 1[02]0' | cut -d ' ' -f 4 | sort -u |
  git cat-file --batch-check='%(objectsize) %(objectname)' | sort -n | cut -d ' ' -f 2 | git cat-file --batch
grep -v '^warning\|^hint' "$GIT_DIR/errors" | head -n 5 >&2
