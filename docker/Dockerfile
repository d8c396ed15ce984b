# Clients must have this image's minor version of Python, and its versions of torch, Triton and PACKAGES.
ARG PYTHON_VERSION=3.12
FROM python:${PYTHON_VERSION}-slim

# Triton builds its launchers at run time, with a C compiler and the base image's Python headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev tini \
    && rm -rf /var/lib/apt/lists/*

# torch brings CUDA's libraries and chooses Triton. Some releases leave Triton's patch level open.
ARG TORCH_VERSION=2.11.0
ARG TRITON_VERSION
RUN pip install --no-cache-dir "torch==${TORCH_VERSION}" "triton${TRITON_VERSION:+==${TRITON_VERSION}}"
# A node takes no part in a search whose code imports a package that it lacks, or has in another version.
ARG PACKAGES
RUN --mount=type=bind,target=/src,rw \
    pip install --no-cache-dir "torch==${TORCH_VERSION}" "/src[metrics]" ${PACKAGES}

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 --user-group tunepool \
    && install --directory --owner tunepool --group tunepool --mode 0700 \
        /cache /keys/allowed /keys/coordinator /keys/node /keys/public /run/tunepool /store
USER 10001:10001
WORKDIR /home/tunepool

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRITON_CACHE_DIR=/cache \
    TUNEPOOL_ADDRESS=ipc:///run/tunepool/socket \
    TUNEPOOL_HOME=/store

HEALTHCHECK --interval=30s --timeout=20s --start-period=30s CMD ["tunepool", "status"]
ENTRYPOINT ["tini", "--"]
CMD ["tunepool", "serve", "--listen", "ipc:///run/tunepool/socket"]
