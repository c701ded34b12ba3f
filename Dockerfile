# A serving image with the kernels inside and no nvcc. Building it needs no GPU. See docs/build.md.
FROM python:3.12-bookworm AS build
ARG TORCH="torch==2.11.0"
ARG KERNELS="--arch sm_90"
# TORCH holds the version.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "${TORCH}"
COPY . /source
# KERNELS holds several arguments.
# hadolint ignore=SC2086
RUN bash /source/scripts/build_wheel.sh /wheels ${KERNELS}

FROM python:3.12-slim-bookworm
# Triton compiles its launchers with a C compiler.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# The wheel names the torch that it was built with.
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl
CMD ["python", "-m", "fused_vendor", "info"]
