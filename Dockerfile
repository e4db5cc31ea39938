# docker build -t pdmesh .
# Without GPUs, add: --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu
FROM debian:12-slim

# pyverbs must come from the same release of rdma-core as libibverbs, and be built for this Python.
# One distribution's packages are both.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates python3-venv python3-pyverbs ibverbs-providers ibverbs-utils \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/pdmesh/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/pdmesh \
    && ln -s /usr/lib/python3/dist-packages/pyverbs /opt/pdmesh/lib/python3.11/site-packages/

# torch is most of the image, so it has a layer of its own.
ARG TORCH_INDEX=
COPY constraints.txt /src/
RUN pip install --constraint /src/constraints.txt ${TORCH_INDEX:+--no-deps --index-url $TORCH_INDEX} torch

COPY pyproject.toml README.md /src/
COPY pdmesh /src/pdmesh
RUN pip install --constraint /src/constraints.txt '/src[redis,opentelemetry]' \
    && python -c 'import pyverbs.qp' \
    && pdmesh --version

RUN useradd --uid 10001 --home-dir /cache --create-home pdmesh
USER 10001
ENV HF_HOME=/cache HF_HUB_DISABLE_TELEMETRY=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the GPU's driver there. And torch must not compile kernels, since the image has no compiler.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 TORCH_DISABLE_NATIVE_JIT=1

# HTTP, control and data. Without a secret, the daemon refuses this address.
EXPOSE 8000 8001 8002
ENTRYPOINT ["pdmesh"]
CMD ["serve", "--host", "0.0.0.0"]
