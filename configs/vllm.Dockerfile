# vLLM's image with pdmesh and RDMA. From the clone: docker build -f configs/vllm.Dockerfile -t vllm-pdmesh .
ARG BASE=vllm/vllm-openai:v0.35.0
FROM $BASE

# pyverbs must match libibverbs, be release 44 or later, and be built for the image's Python. Ubuntu 24.04's
# package is all three. On another base these steps fail, so that no image is built that silently lacks RDMA.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-pyverbs ibverbs-providers \
    && rm -rf /var/lib/apt/lists/* \
    && dpkg --compare-versions "$(dpkg-query --show --showformat='${Version}' python3-pyverbs)" ge 44 \
    && ln -s /usr/lib/python3/dist-packages/pyverbs "$(python3 -c 'import site; print(site.getsitepackages()[0])')" \
    && python3 -c 'import pyverbs.qp'

COPY pyproject.toml README.md /src/
COPY pdmesh /src/pdmesh
RUN python3 -m pip install --no-cache-dir /src && pdmesh --version
