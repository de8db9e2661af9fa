# shellcheck shell=sh
# In the caller's workspace. Takes a repository, a branch and its commit, and reads a pack.
cd "$1" || exit
git -c core.fsync=objects unpack-objects -q
git rev-list --quiet --objects "$3" --not "$3^"
git -c core.fsync=reference update-ref -m delegate_task "refs/heads/$2" "$3"
