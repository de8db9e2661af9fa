# Stands in for the official Alpine image: the server, and BusyBox's wget.
FROM toolyard-test/debian
RUN apt-get update && apt-get install -y --no-install-recommends busybox nats-server \
    && ln -s /bin/busybox /usr/local/bin/wget
CMD ["nats-server"]
