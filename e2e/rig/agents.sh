#!/usr/bin/env bash
# The real coding agents, from their makers' npm packages. They are only ever run inside a sandbox.
#
#   agents.sh fetch            downloads them, once
#   agents.sh run COMMAND...   beside an engine: makes the image toolyard-test/agents, once, and runs the command
set -euo pipefail
packages=(@anthropic-ai/claude-code@2.1.358 opencode-ai@1.19.5)
folder=${XDG_CACHE_HOME:-$HOME/.cache}/toolyard/agents/$(echo "${packages[*]}" | sha256sum | cut -c 1-12)

if [ "$1" = fetch ]; then
  [ ! -d "$folder/bin" ] || exit 0
  rm -rf "${folder%/*}"
  npm install --silent --ignore-scripts --prefix "$folder/npm" "${packages[@]}"
  platform=linux-$(node -p process.arch)
  mkdir "$folder/new"
  mv "$folder/npm/node_modules/"{"@anthropic-ai/claude-code-$platform/claude","opencode-$platform/bin/opencode"} "$folder/new"
  rm -r "$folder/npm"
  mv "$folder/new" "$folder/bin"
  exit
fi

stamp=$(docker image inspect --format '{{.Id}}' toolyard-test/workspace)-${folder##*/}
if [ "$(docker image inspect --format '{{.Config.Labels.stamp}}' toolyard-test/agents 2> /dev/null)" != "$stamp" ]; then
  printf 'FROM toolyard-test/workspace\nCOPY bin /usr/local/bin\n' > "$folder/Dockerfile"
  said=$(docker build --network none --label "stamp=$stamp" --tag toolyard-test/agents "$folder" 2>&1) || { echo "$said" >&2 && exit 1; }
fi
exec "${@:2}"
