#!/bin/sh
# Runs a command in a new workspace as a client would, and deletes all that this made.
set -eu
toolyard health
user=service:helm-test-$(date +%s)
TOOLYARD_TOKEN=$(toolyard token create "$user" --expires 15m)
export TOOLYARD_TOKEN
trap 'toolyard user delete "$user" --with-workspaces' EXIT

call() {
  printf '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"%s","arguments":%s}}\n' "$1" "$2" | toolyard stdio
}

# A first image or a new node can take several calls' time.
for _ in 1 2 3 4 5 6; do
  answer=$(call devbox_start '{}')
  case $answer in *WORKSPACE_STARTING*) ;; *) break ;; esac
done
answer=$(call devbox_exec '{"command":"expr 40 + 2 > sum && cat sum"}')
case $answer in
  *'"stdout":"42\n"'*) echo "A command ran in a new workspace." ;;
  *) echo "$answer" && exit 1 ;;
esac
