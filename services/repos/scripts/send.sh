# shellcheck shell=sh
# In the caller's workspace. Takes a repository, a commit, and "history" or "".
# Prints a line of the commits whose parents are left out, and then a pack.
cd "$1" || exit
if [ -n "$3" ]; then
  # A partial clone would download all that it lacks.
  export GIT_NO_LAZY_FETCH=1
  shallow=$(git rev-parse --git-path shallow)
  [ ! -e "$shallow" ] || tr '\n' ' ' < "$shallow"
  echo
  echo "$2" | git pack-objects --quiet --revs --delta-base-offset --stdout
else
  echo "$2"
  printf '%s\n' "--shallow $2" "$2" | git pack-objects --quiet --revs --delta-base-offset --stdout
fi
