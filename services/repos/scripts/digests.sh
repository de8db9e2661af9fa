# shellcheck shell=sh
# In a sandbox. Takes a folder, and paths in it. Prints a line for each: its SHA-256, "link", "other" or "absent".
cd "$1" || exit
shift
for path in "$@"; do
  if [ -L "./$path" ]; then
    echo link
  elif [ -f "./$path" ] && [ -r "./$path" ]; then
    sha256sum < "./$path" | cut -c 1-64
  elif [ -e "./$path" ]; then
    echo other
  else
    echo absent
  fi
done
