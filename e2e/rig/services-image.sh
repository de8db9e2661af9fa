#!/usr/bin/env bash
# Builds the shipped Dockerfile's last stage with the binaries under test, in place of those that it would compile.
# Usage: services-image.sh TAG TOOLYARD RUNNER
set -euo pipefail
context=$(mktemp -d)
trap 'rm -r "$context"' EXIT
mkdir "$context/built"
strip -o "$context/built/toolyard" "$2"
install "$3" "$context/built/toolyard-runner"
{
  cat << 'END'
FROM toolyard-test/with-git AS with-git
FROM toolyard-test/debian AS build
COPY built /built
END
  sed -n '/^FROM with-git/,$p' "$(dirname "${BASH_SOURCE[0]}")/../../deploy/images/toolyard.Dockerfile"
} > "$context/Dockerfile"
said=$(docker build --network none --tag "$1" "$context" 2>&1) || { echo "$said" >&2 && exit 1; }
docker image prune --force > /dev/null
