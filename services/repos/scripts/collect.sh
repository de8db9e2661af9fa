# shellcheck shell=sh disable=SC2016
# In a sandbox, after its agent. Takes the checkout, the base commit, the object format, a mark, the most bytes of a
# file to read, lines for .gitignore, and the submodules. With FROM_SCRATCH it reads a pack of the base.
# Prints a raw diff, a NUL, and then the new contents as `git cat-file --batch` does, the smallest first.
read_no_configuration
folder=$1 base=$2 format=$3 mark=$4 max_bytes=$5 excludes=$6
shift 6
own=$HOME/.toolyard-task
if [ -n "${FROM_SCRATCH:-}" ]; then GIT_DIR=$(mktemp -d); else GIT_DIR=$(mktemp -d "$own/git.XXXXXX"); fi
export GIT_DIR
git init --quiet --bare --template= --object-format="$format"
printf '[core]\nlooseCompression = 0\nsafecrlf = false\nprotectHFS = true\n' >> "$GIT_DIR/config"
mkdir -p "$GIT_DIR/info" "$folder"
printf '%s\n' "$excludes" > "$GIT_DIR/info/exclude"
convert_nothing_if_raw "$GIT_DIR"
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

# What git would hide, hang on or die of is replaced. A mark in a file's name stands for a repository inside this one,
# and the mark as its content for something too large or too deep.
for submodule in "$@"; do
  if [ ! -L "$submodule" ] && [ -d "$submodule" ] && [ -n "$(ls -A -- "$submodule")" ]; then : > "./$submodule$mark"; fi
done
too_deep=.$(seq 64 | sed 's|.*|/*|' | tr -d '\n')
too_long="$(seq 3000 | sed 's/.*/?/' | tr -d '\n')*"
find . -path ./.git -prune \
  -o -name .git -prune -exec sh -c ': > "${1%.git}$0"; chmod -R u+rwX "$1"; rm -rf "$1"' "$mark" {} \; \
  -o \( -type d \( -path "$too_deep" -o -path "$too_long" \) -o -type f -size "+${max_bytes}c" \) -prune \
  -exec sh -c 'chmod -R u+rwX "$1"; rm -rf "$1" && printf %s "$0" > "$1"' "$mark" {} \; \
  -o -type d ! -perm -700 -exec chmod u+rwx {} \; \
  -o -type f ! -perm -400 -exec chmod u+r {} \; \
  -o ! -type d ! -type f ! -type l -exec rm -f {} \; 2> /dev/null || true

git update-index -q --ignore-missing --refresh > /dev/null 2>&1 || true
{ git add --all --ignore-errors || [ $? = 1 ]; } 2> "$GIT_DIR/errors" || {
  # One file can be fatal, such as one that is not in the encoding that .gitattributes gives it.
  git ls-files -z --modified --others --exclude-standard | xargs -0 -r -n 1 sh -c '
    git --literal-pathspecs add --all -- "$0" 2> /dev/null && exit
    echo "* -working-tree-encoding" > "$GIT_DIR/info/attributes"
    git --literal-pathspecs add --all -- "$0"
    rm "$GIT_DIR/info/attributes"' 2> "$GIT_DIR/errors"
}
git ls-files -z --others --exclude-standard --exclude="!*$mark" | xargs -0 -r sh -c '
  for path; do case $path in *"$0") git update-index --add -- "$path" ;; esac; done' "$mark" 2>> "$GIT_DIR/errors" || true
git diff-index --cached --raw --no-renames "$base" -- > "$GIT_DIR/changes"
git diff-index --cached --raw --no-renames -z "$base" --
printf '\0'
cut -f 1 "$GIT_DIR/changes" | grep -E '^:[0-9]+ 1[02]0' | cut -d ' ' -f 4 | sort -u |
  git cat-file --batch-check='%(objectsize) %(objectname)' | sort -n | cut -d ' ' -f 2 | git cat-file --batch
grep -v -e '^warning' -e '^hint' "$GIT_DIR/errors" | head -n 5 >&2
