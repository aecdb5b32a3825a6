# From the repository's root:
#   docker build -f deploy/Dockerfile -t rayvec .
#   docker build -f deploy/Dockerfile -t rayvec-gpu --build-arg EXTRAS='[gpu]' .
FROM python:3.11-slim

ARG EXTRAS=
# KubeRay's probes use wget. Triton builds its launcher with a C compiler; torch brings CUDA itself.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget ${EXTRAS:+gcc libc6-dev} \
    && rm -rf /var/lib/apt/lists/*

# This torch comes with CUDA 12.8 and its own Triton, and runs on drivers from 570. From 2.11 on,
# PyPI's build has CUDA 13, which needs driver 580.
ARG TORCH=2.10.*
RUN if [ -n "$EXTRAS" ]; then pip install --no-cache-dir "torch==$TORCH"; fi
# GKE mounts the driver here, and does not tell the loader. Other clouds read the last variable.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

COPY pyproject.toml README.md /src/
COPY configs /src/configs
COPY pipeline /src/pipeline
COPY workers /src/workers
# The manifests' rayVersion must name the same release.
RUN pip install --no-cache-dir "ray[data,default]==2.61.*" "/src${EXTRAS}"

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
