#!/usr/bin/env bash
# Fills the current folder for e2e/clients/forge.ts: a certificate for *.N.test, a private repository each for ann and bob,
# and one package for pip, npm and cargo, beside the rig's apt repository. Usage: forge.sh N
set -euo pipefail
site=https://packages.$1.test

key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1)
openssl req -x509 "${key[@]}" -subj /CN=authority -addext keyUsage=keyCertSign -keyout ca.key -out ca.pem
openssl req -x509 "${key[@]}" -subj /CN=forge -keyout site.key -out site.pem -CA ca.pem -CAkey ca.key \
  -addext "subjectAltName=DNS:git.$1.test,DNS:packages.$1.test,DNS:other.$1.test" -addext basicConstraints=CA:FALSE

for owner in ann bob; do
  git init -q -b main source
  echo "only for $owner" > source/README
  git -C source add . && git -C source -c user.name=Founder -c user.email=founder@example.com commit -qm Begin
  git clone -q --bare source "git/$owner/private.git" && rm -rf source
done

mkdir -p www/{pip/greeter,npm,cargo/gr/ee} build/{greeter-1.0.dist-info,package,greeter-1.0.0/src}
[ -z "${TOOLYARD_E2E_APT:-}" ] || ln -s "$TOOLYARD_E2E_APT" www/apt
echo hello > www/hello
cd build

echo 'GREETING = "from pip"' > greeter.py
printf 'Metadata-Version: 2.1\nName: greeter\nVersion: 1.0\n' > greeter-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > greeter-1.0.dist-info/WHEEL
touch greeter-1.0.dist-info/RECORD
python3 -m zipfile -c ../www/pip/greeter/greeter-1.0-py3-none-any.whl greeter.py greeter-1.0.dist-info
echo '<!DOCTYPE html><a href="greeter-1.0-py3-none-any.whl">greeter-1.0-py3-none-any.whl</a>' > ../www/pip/greeter/index.html

manifest='"name": "greeter", "version": "1.0.0"'
echo "{ $manifest }" > package/package.json
echo 'module.exports = "from npm";' > package/index.js
tar -czf ../www/npm/greeter.tgz package
echo "{ \"name\": \"greeter\", \"dist-tags\": { \"latest\": \"1.0.0\" },
  \"versions\": { \"1.0.0\": { $manifest, \"dist\": { \"tarball\": \"$site/npm/greeter.tgz\" } } } }" > ../www/npm/greeter

printf '[package]\nname = "greeter"\nversion = "1.0.0"\nedition = "2021"\n' > greeter-1.0.0/Cargo.toml
echo 'pub const GREETING: &str = "from cargo";' > greeter-1.0.0/src/lib.rs
tar -czf ../www/cargo/greeter.crate greeter-1.0.0
sum=$(sha256sum < ../www/cargo/greeter.crate | cut -d' ' -f1)
echo "{\"dl\": \"$site/cargo/{crate}.crate\"}" > ../www/cargo/config.json
echo "{\"name\":\"greeter\",\"vers\":\"1.0.0\",\"deps\":[],\"cksum\":\"$sum\",\"features\":{}}" > ../www/cargo/gr/ee/greeter
