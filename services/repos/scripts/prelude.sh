# shellcheck shell=sh
# Comes before each of the other scripts. All of them are harmless to repeat.
set -eu

# With an error code, and a message for the caller.
refuse() {
  printf '\n%s %s\n' "$1" "$2" >&2
  exit 64
}

need_git() {
  [ -n "$(unset -f git && command -v git)" ] || refuse GIT_FAILED "$1 has no git. Install it, or use an image that has it."
}

git() {
  command git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c core.protectHFS -c gc.auto=0 "$@"
}

# With RAW, .gitattributes changes no file's bytes in the repository whose git folder is $1.
convert_nothing_if_raw() {
  [ -n "${RAW:-}" ] || return 0
  mkdir -p "$1/info"
  echo '* -text -ident -filter -working-tree-encoding' > "$1/info/attributes"
}

# In a sandbox, where the agent may have written any file.
read_no_configuration() {
  export GIT_CONFIG_NOSYSTEM=1 GIT_CONFIG_GLOBAL=/dev/null XDG_CONFIG_HOME=/dev/null
}
