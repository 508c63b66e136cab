# From the checkout's root:
#   docker build -f deploy/Dockerfile -t batchline .
#   docker build -f deploy/Dockerfile -t batchline:cuda --target cuda .
# Choose runtimes with --build-arg EXTRAS=...

FROM nvidia/cuda:13.0.1-cudnn-runtime-ubuntu24.04 AS cuda
ARG EXTRAS=grpc,otel,postgres,s3,sklearn,transformers
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libgomp1 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/batchline \
    && useradd --uid 10001 --create-home batchline \
    && install -d -o batchline /data /artifacts /environments
ENV PATH=/opt/batchline/bin:$PATH BATCHLINE_HOME=/data/home
# pip installs what batchline needs, uv included, and uv adds the extras. Both check every hash.
# The two builds of ONNX Runtime own the same files, so one takes the other's place.
RUN --mount=target=/source \
    export UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_PYTHON=/opt/batchline/bin/python \
    && pip install --no-cache-dir --require-hashes --no-deps -r /source/requirements.txt \
    && sh /source/scripts/install-pinned "$UV_PYTHON" ".[$EXTRAS]" \
    && uv pip uninstall onnxruntime \
    && uv pip install --require-hashes --no-deps -c /source/requirements-extras.txt \
        "$(grep -o '^onnxruntime-gpu==[^ ]*' /source/requirements-extras.txt)"
USER 10001
ENTRYPOINT ["batchline"]
CMD ["worker"]

FROM python:3.11-slim-bookworm AS cpu
ARG EXTRAS=grpc,otel,postgres,s3,sklearn
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home batchline \
    && install -d -o batchline /data /artifacts /environments
ENV BATCHLINE_HOME=/data/home
RUN --mount=target=/source \
    export UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 \
    && pip install --no-cache-dir --require-hashes --no-deps -r /source/requirements.txt \
    && sh /source/scripts/install-pinned /usr/local/bin/python ".[$EXTRAS]"
USER 10001
EXPOSE 8000 50051
ENTRYPOINT ["batchline"]
CMD ["serve", "--host", "0.0.0.0"]
