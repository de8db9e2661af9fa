#!/usr/bin/env bash
# Backs the Compose stack up into a new folder, or restores that folder into an empty stack. Run it where you run
# `docker compose`.
#
#   deploy/backup.sh save FOLDER
#   deploy/backup.sh restore FOLDER
#
# The folder has every secret and everyone's files. Keep .env, models.env, bridge.env and config/ with it.
set -euo pipefail
umask 077

own_volumes=(secrets gateway site vm-site snapshots)

fail() {
  echo "backup.sh: $*" >&2
  exit 1
}

compose() {
  if docker compose version > /dev/null 2>&1; then docker compose "$@"; else docker-compose "$@"; fi
}

# Runs a command with the volume $1 as the current folder, in Toolyard's image.
in_volume() {
  docker run --rm --interactive --network none --log-driver none --user 0:0 --volume "$1:/volume" --workdir /volume \
    --entrypoint "$2" "$image" "${@:3}"
}

# Reads the names that Compose gave things from a container of the stack.
find_stack() {
  local container
  container=$(compose ps --all --quiet secrets)
  [ -n "$container" ] || fail "there is no stack here; run this where you run docker compose"
  image=$(docker inspect --format '{{.Image}}' "$container")
  project=$(docker inspect --format '{{index .Config.Labels "com.docker.compose.project"}}' "$container")
}

pack() {
  # 1 means that a file changed while it was read, as they do in a workspace that is in use.
  # shellcheck disable=SC2016
  in_volume "$1" sh -c 'tar "$@"; [ $? -le 1 ]' tar --create --gzip --sparse --numeric-owner \
    --warning=no-file-ignored "${@:3}" . > "$2" < /dev/null
  gzip --test "$2"
}

unpack() {
  in_volume "$1" tar --extract --gzip --numeric-owner --same-permissions < "$2"
}

save() {
  [ ! -e "$folder" ] || fail "$folder exists; name a new folder"
  find_stack
  [ -z "$(compose --profile vm ps --quiet vm)" ] ||
    fail "a VM's disk cannot be copied while it may change; run docker compose stop vm first"
  mkdir -p "$folder/workspaces"
  # The database first, so that every workspace that it knows is among the volumes.
  compose exec -T postgres pg_dump --username toolyard --format custom toolyard > "$folder/database.dump"
  for name in "${own_volumes[@]}"; do
    pack "${project}_$name" "$folder/$name.tar.gz" --exclude=./site/log-reserve --exclude='./containers/kit' \
      --exclude='./containers/throwaway' --exclude='./containers/*/read-only' --exclude='./containers/*/awake' \
      --exclude='./containers/*/last-seen' --exclude=./vms/kit
  done
  store=$(in_volume "${project}_site" cat site/fingerprint < /dev/null)
  for volume in $(docker volume ls --quiet --filter "label=toolyard.store=$store"); do
    docker volume inspect --format '{{range $name, $value := .Labels}}{{$name}}={{$value}}{{println}}{{end}}' "$volume" \
      > "$folder/workspaces/$volume.labels"
    pack "$volume" "$folder/workspaces/$volume.tar.gz"
  done
  date -u +%FT%TZ > "$folder/complete"
  echo "Saved in $folder."
}

restore() {
  [ -f "$folder/complete" ] || fail "$folder is not a complete backup"
  shopt -s nullglob
  for archive in "$folder"/workspaces/*.tar.gz; do
    volume=$(basename "$archive" .tar.gz)
    ! docker volume inspect "$volume" > /dev/null 2>&1 || fail "the volume $volume exists; restore only into an empty stack"
  done
  [ -z "$(compose ps --quiet)" ] || fail "the stack is running; restore only into an empty one"
  compose create secrets
  compose create
  find_stack
  for name in "${own_volumes[@]}" postgres; do
    [ -z "$(in_volume "${project}_$name" ls -A < /dev/null)" ] || fail "the volume ${project}_$name is not empty"
  done

  for name in "${own_volumes[@]}"; do
    unpack "${project}_$name" "$folder/$name.tar.gz"
  done
  for archive in "$folder"/workspaces/*.tar.gz; do
    volume=$(basename "$archive" .tar.gz)
    mapfile -t labels < <(grep . "${archive%.tar.gz}.labels")
    docker volume create "${labels[@]/#/--label=}" "$volume" > /dev/null
    unpack "$volume" "$archive"
  done
  compose up --detach --wait postgres
  compose exec -T postgres pg_restore --username toolyard --dbname toolyard --single-transaction < "$folder/database.dump"
  compose up --detach --wait
  # It may have been drained for the backup.
  compose run --rm -T toolyard site resume compose < /dev/null
  echo "Restored from $folder."
}

[ $# = 2 ] || fail "usage: backup.sh save|restore FOLDER"
folder=$2
case $1 in
  save) save ;;
  restore) restore ;;
  *) fail "usage: backup.sh save|restore FOLDER" ;;
esac
