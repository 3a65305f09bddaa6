#!/bin/sh
# Writes the databases' passwords to the .env beside docker-compose.yml. Those already there stay.
set -eu
cd "$(dirname "$0")/.."
umask 077
touch .env
chmod 600 .env
for name in POSTGRES_PASSWORD STORE_DB_PASSWORD TEMPORAL_DB_PASSWORD; do
  if ! grep -q "^$name=" .env; then
    printf '\n%s=%s\n' "$name" "$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')" >>.env
    echo "Added $name to .env"
  fi
done
