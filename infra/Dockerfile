# From the repository root: docker build -f infra/Dockerfile -t tnf .
# torch's wheels include CUDA 13, cuDNN and NCCL. The node needs only NVIDIA driver 580 or later.
FROM python:3.14-slim-trixie

# g++ for run.compile, wget for KubeRay's probes, and the other packages for Ray's cluster launcher.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY tnf /src/tnf
COPY tnf_core /src/tnf_core
COPY pipeline /src/pipeline
COPY jobs /src/jobs
RUN pip install --no-cache-dir uv \
    && cd /src \
    && uv pip install --system --no-cache --compile-bytecode --constraint constraints.txt \
        ".[dicom,geotiff,netcdf,nifti]" --group image \
    && rm -rf /src

# `ray up` mounts its token under ~/.ray, which Docker would otherwise create for root.
RUN useradd --create-home --uid 1000 ray && install --directory --owner ray /home/ray/.ray
USER 1000
WORKDIR /home/ray
# `ray up` reads HOME from the image, and mounts files under /root without it.
# GKE mounts the driver under /usr/local/nvidia.
ENV HOME=/home/ray \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0
