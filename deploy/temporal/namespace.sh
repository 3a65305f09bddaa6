#!/bin/sh
# Creates TEMPORAL_NAMESPACE and Handrail's search attributes. It may be run again.
set -eu

# A new server, and then a new namespace, take some seconds to be usable.
patiently() {
  tries=60
  until "$@"; do
    tries=$((tries - 1))
    [ "$tries" -gt 0 ] || exit 1
    sleep 1
  done
}

namespace() {
  temporal operator namespace describe --namespace "$TEMPORAL_NAMESPACE" >/dev/null 2>&1 ||
    temporal operator namespace create --namespace "$TEMPORAL_NAMESPACE" --retention 720h
}

patiently namespace
patiently temporal operator search-attribute create --namespace "$TEMPORAL_NAMESPACE" \
  --name HandrailAgent --type Keyword \
  --name HandrailTenant --type Keyword \
  --name HandrailStatus --type Keyword \
  --name HandrailStatusText --type Keyword \
  --name HandrailPollAfterMs --type Int
