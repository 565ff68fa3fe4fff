# From the repository's root:
#   docker build --file daemon/packaging/Dockerfile --build-arg VERSION=$(git describe --tags --always) --tag warmpath .

FROM docker.io/library/rust:1-bookworm AS rust

FROM docker.io/library/golang:1.26-bookworm AS build
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
WORKDIR /src
COPY . .
ARG VERSION=unknown
RUN make build VERSION="$VERSION"

# The program needs glibc and libgcc, which this image has.
FROM docker.io/library/debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /src/bin/warmpath /usr/local/bin/warmpath
RUN install -d -o 65532 -g 65532 /var/lib/warmpath
ENV STATE_DIRECTORY=/var/lib/warmpath
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/warmpath"]
CMD ["serve", "--config", "/etc/warmpath/warmpath.yaml"]
