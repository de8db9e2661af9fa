# shellcheck shell=sh
# In a sandbox. Takes the path of a virtual environment, and reads a tar of it.
[ ! -e "$1" ] || { chmod -R u+w "$1" && rm -rf "$1"; }
mkdir -p "$1" 2> /dev/null ||
  refuse INVALID_PYTHON_ENV "The sandbox cannot have python_env at $1. Move it under $PWD, or use a profile with allow_root."
tar -x -o -f - -C "$1"
chmod -R a+rX,a-w "$1"
