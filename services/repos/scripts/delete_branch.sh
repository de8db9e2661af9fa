# shellcheck shell=sh
# In the caller's workspace. Takes a repository, a branch, and how the last commit must be described, or "".
cd "$1" || exit
if [ -n "$3" ] && made=$(git log -1 --no-show-signature --format='%ae %s' "refs/heads/$2" -- 2> /dev/null); then
  case $made in
    "$3"*) ;;
    *) refuse INVALID_ARGUMENT "$2 is no delegation's branch, so it was left alone. Delete it with git, if you mean to." ;;
  esac
fi
git branch --quiet --delete --force "$2"
