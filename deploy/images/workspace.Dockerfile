# The workspace image. A worker builds it by itself when it is missing. Any other Linux image works too.
ARG BASE=debian:trixie-slim
FROM ${BASE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates curl gh git jq less nano nodejs npm pkg-config procps \
        python-is-python3 python3 python3-dev python3-pip python3-venv ripgrep unzip xz-utils zip \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

# `pip install` and `npm install -g` go to the home, which needs no root and outlives the container.
RUN printf '%s\n' 'export PATH="$HOME/.local/bin:$PATH"' 'export NPM_CONFIG_PREFIX="$HOME/.local"' \
        > /etc/profile.d/home-installs.sh
ENV PIP_BREAK_SYSTEM_PACKAGES=1 LANG=C.UTF-8

# A pod starts without root, so the runner cannot add its user there. Some bases have one with that id.
RUN getent passwd 1000 || useradd --uid 1000 --user-group --home-dir /home/dev --no-create-home --shell /bin/bash dev
