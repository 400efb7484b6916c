# Build from the repository's root: docker build -f deploy/Dockerfile -t shuntly:0.2.0 .
# tools/release supplies the stage `build` ready-made, and uses only the second.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && strip target/release/shuntly
# The image holds the binary, the libraries that it links and the authorities for TLS to servers.
RUN install -D target/release/shuntly /image/usr/local/bin/shuntly \
    && cp --parents --dereference /etc/ssl/certs/ca-certificates.crt \
       $(ldd target/release/shuntly | grep -o '/[^ ]*') /image

FROM scratch
COPY --from=build /image /
USER 65532:65532
EXPOSE 11211 9150
ENTRYPOINT ["/usr/local/bin/shuntly"]
CMD ["--listen", "0.0.0.0:11211", "--admin", "0.0.0.0:9150"]
