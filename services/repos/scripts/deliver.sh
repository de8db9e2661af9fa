# shellcheck shell=sh
# In the caller's workspace. Takes a repository, a branch, its commit, and "large" or "". Reads a pack.
cd "$1" || exit
if [ -n "$4" ]; then git index-pack --stdin > /dev/null; else git -c core.fsync=objects unpack-objects -q; fi
git rev-list --quiet --objects "$3" --not "$3^"

# An earlier attempt may have made the branch, which someone may have built on since.
earlier=$(git rev-parse --quiet --verify "refs/heads/$2") || true
if [ -n "$earlier" ]; then
  if git merge-base --is-ancestor "$3" "$earlier"; then exit; fi
  described() { git log -1 --no-show-signature --format='%P %ce %s' "$1" --; }
  [ "$(described "$earlier")" = "$(described "$3")" ] || refuse GIT_FAILED "$2 exists, with other work. Rename it."
fi
git -c core.fsync=reference update-ref -m delegate_task "refs/heads/$2" "$3" "$earlier"
