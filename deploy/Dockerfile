# From the repository's root: docker build -f deploy/Dockerfile -t meshlaunch .
# torch's wheels bring CUDA and NCCL with them, and the node brings the driver.
FROM python:3.11-slim-bookworm

# torch.compile builds its launchers with a C++ compiler.
# NCCL needs the verbs library and its drivers for InfiniBand and RoCE, and without them falls back to TCP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# Some clusters, such as GKE, mount the driver here and leave it to the image to find it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
ENV PATH=$PATH:/usr/local/nvidia/bin
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY launcher launcher
COPY conf conf
COPY models models
COPY recipes recipes
RUN pip install --no-cache-dir -c constraints.txt '.[hf,s3]'

RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["python", "-m", "launcher"]
