#!/usr/bin/env bash
# Installs HAProxy for the deployment tests. Debian's package is unpacked into TOOLS, because installing it would
# start a service.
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
mkdir -p lists/partial cache kept

# With package lists of its own, apt-get needs no root.
apt_get() {
  apt-get --quiet -o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch/cache" \
    -o APT::Sandbox::User="$(id -un)" "$@"
}

say "unpacking the haproxy package into $TOOLS/haproxy"
# One unreachable source fails the update, though the others may have the packages.
apt_get --quiet update || true
# The libraries that it needs and this system lacks.
mapfile -t libraries < <(apt_get install --simulate --no-install-recommends haproxy | awk '/^Inst lib/ { print $2 }')
apt_get --quiet download haproxy "${libraries[@]}"
for package in *.deb; do
  dpkg-deb --extract "$package" kept
done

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
