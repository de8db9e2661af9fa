# shellcheck shell=sh
# In a sandbox. Takes the path of a virtual environment.
said=$("$1/bin/python" -c '' 2>&1) && exit
wanted=$(sed -n 's/^home *= *//p; s/^version[_a-z]* *= *//p' "$1/pyvenv.cfg" | tr '\n' ' ')
refuse INVALID_PYTHON_ENV "The interpreter of $1 (${wanted% }) is absent from the sandbox, or does not run there: \
$(echo "$said" | tail -n 1). Make the environment with the Python of the sandbox's image."
