# The workspace image with more toolchains, and an apt repository of a real database for the tests to serve.
FROM toolyard-test/workspace
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends cargo cmake golang-go \
    && mkdir -p /srv/apt/partial \
    && apt-get install -y --no-install-recommends --download-only -o Dir::Cache::archives=/srv/apt redis-server \
    && cd /srv/apt && rm -r partial lock && for file in *%3a*; do mv "$file" "$(echo "$file" | sed 's/%3a/./')"; done \
    && dpkg-scanpackages . > Packages
