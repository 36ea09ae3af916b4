# An image for both workers and controllers. From the repository's root:
#     docker build -f deploy/Dockerfile -t danaus .
# PyPI's torch brings the CUDA libraries. For ROCm or the CPU, give --build-arg TORCH_INDEX=URL.
ARG PYTHON=3.11

FROM python:${PYTHON}-bookworm AS build
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:${PYTHON}-slim-bookworm
ARG TORCH_INDEX=
RUN apt-get update \
    && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "${TORCH_INDEX}"} torch
COPY --from=build /wheels /wheels
RUN pip install --no-cache-dir "$(echo /wheels/danaus-*.whl)[train,kubernetes]"
RUN useradd --create-home --uid 1000 danaus
USER 1000
WORKDIR /home/danaus
CMD ["danaus", "worker"]
