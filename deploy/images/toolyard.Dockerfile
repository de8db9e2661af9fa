# Every service of Toolyard, and the static runner that an executor puts into containers. Build it from the
# repository's root.
ARG RUST=rust:1.95-trixie
ARG BASE=debian:trixie-slim

# For the repos service.
FROM ${BASE} AS with-git
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends git \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

FROM ${RUST} AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --workspace --bin toolyard && deploy/build-runner.sh --release \
    && mkdir /built && strip -o /built/toolyard target/release/toolyard && cp target/release/toolyard-runner /built

FROM with-git
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /built /usr/local/bin
RUN install -d -o 10001 -g 10001 -m 700 /data && install -d -o 10004 -g 10004 -m 700 /scratch \
    && install -d -o 10002 -g 10002 -m 700 /snapshots && mkdir /config
ENV TOOLYARD_DATA_DIR=/data
WORKDIR /config
USER 10001:10001
ENTRYPOINT ["toolyard"]
