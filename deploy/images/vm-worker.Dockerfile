# A worker for VM workspaces: Toolyard, QEMU and a base image. Build the image of toolyard.Dockerfile first.
ARG SERVICES=toolyard:local
ARG BASE=debian:trixie-slim

FROM ${BASE} AS qemu
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates e2fsprogs qemu-system-x86 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

FROM ${SERVICES} AS services

FROM qemu AS build
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends mmdebstrap squashfs-tools
COPY --from=services /usr/local/bin /built
# For `toolyard vm image build`, such as --include=golang.
ARG IMAGE_OPTIONS=
RUN TOOLYARD_VM_IMAGES=/images /built/toolyard vm image build ${IMAGE_OPTIONS}

FROM qemu
COPY --from=build /images /images
COPY --from=build /built /usr/local/bin
RUN install -d -o 10001 -g 10001 -m 700 /data && mkdir /config
ENV TOOLYARD_DATA_DIR=/data DEVBOX_RUNTIME_MODE=vm
WORKDIR /config
USER 10001:10001
# A VM keeps its base image when the worker's own is replaced, so that is copied to the data directory.
ENTRYPOINT ["sh", "-c", "toolyard vm image import /images >&2 && exec toolyard \"$@\"", "toolyard"]
