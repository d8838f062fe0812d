#!/usr/bin/env bash
# Installs HAProxy for the deployment tests.
source "$(dirname "$0")/common.sh"

wanted=2.6

[ ! -x "$TOOLS/haproxy/haproxy" ] || exit 0
if have haproxy && at_least "$wanted" "$(haproxy -v | sed -n '1s/.* version //p')"; then
  exit 0
fi
{ have apt-get && have dpkg-deb; } || fail "the tests need HAProxy $wanted or later on PATH; install the haproxy package"

scratch=$(mktemp -d "$TOOLS/scratch.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

say "unpacking the haproxy package into $TOOLS/haproxy"
apt_unpack "$scratch/kept" haproxy || fail "cannot fetch the haproxy package; put HAProxy $wanted or later on PATH"

cat >kept/haproxy <<'SCRIPT'
#!/bin/sh
here=$(dirname "$0")
LD_LIBRARY_PATH=$(printf '%s:' "$here"/usr/lib/*-linux-*)$here/usr/lib exec "$here/usr/sbin/haproxy" "$@"
SCRIPT
chmod +x kept/haproxy

found=$(kept/haproxy -v | sed -n '1s/.* version //p')
at_least "$wanted" "$found" || fail "HAProxy $wanted or later is needed, and the package is $found; put a newer one on PATH"
rm -rf "$TOOLS/haproxy"
mv kept "$TOOLS/haproxy"
