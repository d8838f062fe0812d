# From the repository's root:
#
#   docker build -f deploy/Dockerfile -t ws-host .
#
# CUDA needs NVRTC at run time, which NVIDIA's runtime images have:
#
#   docker build -f deploy/Dockerfile -t ws-host --build-arg BASE=nvidia/cuda:12.8.1-runtime-ubuntu24.04 .

ARG BASE=debian:bookworm-slim

FROM rust:1.95-bookworm AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends cmake g++ libopenblas-dev \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked --package ws-host \
    && cp target/release/ws-host /ws-host

FROM ${BASE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 libopenblas0-pthread libstdc++6 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/ws-host --create-home ws-host
COPY --from=build /ws-host /usr/local/bin/ws-host
# One volume holds the store, the guests, downloaded models and compiled code.
ENV XDG_DATA_HOME=/var/lib XDG_CACHE_HOME=/var/lib/ws-host/cache
VOLUME /var/lib/ws-host
WORKDIR /var/lib/ws-host
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["ws-host"]
CMD ["serve", "--host", "0.0.0.0"]
