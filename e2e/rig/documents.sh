#!/usr/bin/env bash
# Unpacks real pages and a PDF from Debian's packages into the folder $1, once. They are not installed, since many
# images leave /usr/share/doc out.
set -euo pipefail
[ ! -e "$1/manual.pdf" ] || exit 0
# shellcheck source=deploy/prerequisites.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../deploy/prerequisites.sh"

rm -rf "$1"
mkdir -p "$1/packages"
cd "$1/packages"
as_root apt-get update -qq
apt-get download -qq -o APT::Sandbox::User="$(id -un)" python3.11-doc postgresql-doc-15 bzip2-doc
for package in *.deb; do dpkg-deb --extract "$package" .; done
mv usr/share/doc/python3.11/html/library ../python
mv usr/share/doc/postgresql-doc-15/html ../postgresql
gunzip usr/share/doc/bzip2/manual.pdf.gz
mv usr/share/doc/bzip2/manual.pdf ..
rm -r "$1/packages"
