# From the repository's root:
#   docker build -f deploy/Dockerfile -t rayvec .
#   docker build -f deploy/Dockerfile -t rayvec-gpu --build-arg EXTRAS='[gpu]' .
FROM python:3.11-slim

ARG EXTRAS=
# KubeRay's probes use wget. Triton builds its launcher with a C compiler; torch brings CUDA itself.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget ${EXTRAS:+gcc libc6-dev} \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /src/
COPY configs /src/configs
COPY pipeline /src/pipeline
COPY workers /src/workers
# The manifests' rayVersion must name the same release.
RUN pip install --no-cache-dir "ray[data,default]==2.61.*" "/src${EXTRAS}"

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
