#!/bin/sh
# Unpacks the system's source package of GoogleTest into the folder $1, without root and without
# installing anything. It fails where apt is not the package manager.
set -eu

mkdir -p "$1/lists/partial" "$1/cache"
cd "$1"
private_apt() { apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD/cache" "$@"; }
apt-get -qq download googletest || { private_apt update && private_apt download googletest; }
dpkg-deb --extract googletest_*.deb .
rm -r lists cache googletest_*.deb
