#!/bin/sh
# Makes the cluster at the first start, from POSTGRES_USER and POSTGRES_PASSWORD_FILE, and runs it as `postgres`.
set -eu
[ "$1" = postgres ] || exec "$@"
as_postgres="setpriv --reuid postgres --regid postgres --init-groups"
install -d -o postgres -g postgres -m 700 "$PGDATA"
if [ "$(id -u)" = 0 ]; then install -d -o postgres -g postgres /var/run/postgresql; else as_postgres=; fi
if [ ! -s "$PGDATA/PG_VERSION" ]; then
  install -o postgres -m 400 "$POSTGRES_PASSWORD_FILE" /tmp/password
  $as_postgres initdb --username "$POSTGRES_USER" --pwfile /tmp/password --encoding UTF8 --no-sync
  echo 'host all all all scram-sha-256' >> "$PGDATA/pg_hba.conf"
  echo "listen_addresses = '*'" >> "$PGDATA/postgresql.conf"
  echo "CREATE DATABASE \"$POSTGRES_USER\"" | $as_postgres postgres --single postgres
fi
exec $as_postgres "$@"
