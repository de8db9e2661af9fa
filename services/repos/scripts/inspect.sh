# shellcheck shell=sh
# In the caller's workspace. Takes a folder of a repository, a revision or "", and a virtual environment or "".
# Prints the repository, the commit, the environment, and "dirty" or "", each ended by a NUL.
need_git "The workspace"

resolved() {
  case $1 in
    \~ | \~/*) set -- "$HOME${1#?}" ;;
    /*) ;;
    *) set -- "./$1" ;;
  esac
  (cd -P "$1" && pwd -P) 2> /dev/null
}

is_within() {
  limit=$(resolved "$2") || return 1
  case $1/ in "${limit%/}"/*) ;; *) return 1 ;; esac
}

check_allowed() {
  [ -z "${REPOS_ROOT:-}" ] || is_within "$1" "$REPOS_ROOT" ||
    refuse NOT_PERMITTED "$2 is outside $REPOS_ROOT (AGENTBOX_REPOS_ROOT)."
}

folder=$(resolved "$1") || refuse ENOENT "$1 is not a folder in the workspace, whose own is $PWD."
check_allowed "$folder" "$1"
environment=
if [ -n "$3" ]; then
  environment=$(resolved "$3") || refuse INVALID_PYTHON_ENV "python_env $3 is not a folder in the workspace."
  { [ -n "${VENVS:-}" ] && is_within "$environment" "$VENVS"; } || check_allowed "$environment" "python_env $3"
  if [ ! -x "$environment/bin/python" ] || [ ! -f "$environment/pyvenv.cfg" ]; then
    refuse INVALID_PYTHON_ENV "python_env $3 is no virtual environment: it needs pyvenv.cfg and a bin/python that runs."
  fi
fi

cd "$folder" || exit
top=$(git rev-parse --show-toplevel 2> /dev/null || git rev-parse --absolute-git-dir 2> /dev/null) ||
  refuse NOT_A_REPOSITORY "$1 is in no repository that git accepts: $(git rev-parse --git-dir 2>&1 | head -n 1)"
check_allowed "$top" "The repository of $1"
common=$(resolved "$(git rev-parse --git-common-dir)")
check_allowed "$common" "The main repository of $1"
if [ -n "$environment" ] && is_within "$top" "$environment"; then
  refuse INVALID_PYTHON_ENV "python_env $3 contains the repository. Make the environment in a folder of its own."
fi

commit=
dirty=
if [ "$2" = HEAD ]; then
  commit=$(git rev-parse --quiet --verify 'HEAD^{commit}') ||
    refuse UNKNOWN_REVISION "The repository $top has no commit yet. Make one first."
  dirty=$(GIT_OPTIONAL_LOCKS=0 git status --porcelain --ignore-submodules 2> /dev/null | head -n 1)
elif [ -n "$2" ]; then
  commit=$(git rev-parse --quiet --verify "$2^{commit}") ||
    refuse UNKNOWN_REVISION "The repository $top has no branch or commit $2."
fi
if [ -n "${NEW_BRANCH:-}" ]; then
  [ -w "$common/objects" ] || refuse EACCES "$common cannot be written, so it could not take the branch."
  if git show-ref --quiet --verify refs/heads/agent; then
    refuse GIT_FAILED "A branch named agent keeps git from making $NEW_BRANCH. Rename it first."
  fi
fi
printf '%s\0' "$top" "$commit" "$environment" "${dirty:+dirty}"
