# From the root of the checkout: docker build -f docker/Dockerfile --target ray -t qfleet:ray .
# The targets are ray, launchpad, ray-cuda and launchpad-cuda.

# Any Debian or Ubuntu with Python and pip will do. Launchpad needs 3.10, with its shared library.
ARG RAY_BASE=python:3.12.12-slim-bookworm
ARG LAUNCHPAD_BASE=python:3.10.19-slim-bookworm

# Dependencies come first, so that a change to the source leaves their layers in the cache.
# There is no virtual environment: KubeRay's login shell would drop it from PATH.

FROM ${RAY_BASE} AS ray-dependencies
# KubeRay's probes call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 1000 qfleet && install -d -o qfleet -g qfleet /code /runs /cluster
ENV PYTHONUNBUFFERED=1 UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 \
    UV_CONSTRAINT=/src/pins.txt RAY_USAGE_STATS_ENABLED=0
COPY constraints/python-3.11-and-later.txt /src/pins.txt
COPY pyproject.toml /src/
# More to install, for your environment.
ARG PACKAGES=
RUN python -m pip install --no-cache-dir --constraint /src/pins.txt uv \
    && uv pip install --requirement /src/pyproject.toml --extra ray ${PACKAGES}
WORKDIR /code
CMD ["qfleet", "doctor"]

FROM ${LAUNCHPAD_BASE} AS launchpad-dependencies
RUN useradd --create-home --uid 1000 qfleet && install -d -o qfleet -g qfleet /code /runs
ENV PYTHONUNBUFFERED=1 UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 \
    UV_CONSTRAINT=/src/pins.txt
COPY constraints/launchpad.txt /src/pins.txt
COPY pyproject.toml /src/
ARG PACKAGES=
RUN python -m pip install --no-cache-dir --constraint /src/pins.txt uv \
    && uv pip install --requirement /src/pyproject.toml --extra launchpad ${PACKAGES}
WORKDIR /code
CMD ["qfleet", "doctor"]

# JAX's wheels bring CUDA's libraries, and the host brings the driver.

FROM ray-dependencies AS ray-cuda-dependencies
RUN uv pip install --requirement /src/pyproject.toml --extra ray --extra cuda

FROM launchpad-dependencies AS launchpad-cuda-dependencies
RUN uv pip install --requirement /src/pyproject.toml --extra launchpad --extra cuda

# The user is a number, because that is how Kubernetes can tell that it is not root.

FROM ray-cuda-dependencies AS ray-cuda
COPY . /src/
RUN uv pip install --no-deps /src && install /src/docker/bin/* /usr/local/bin/
USER 1000:1000

FROM launchpad-cuda-dependencies AS launchpad-cuda
COPY . /src/
RUN uv pip install --no-deps /src
USER 1000:1000

FROM launchpad-dependencies AS launchpad
COPY . /src/
RUN uv pip install --no-deps /src
USER 1000:1000

FROM ray-dependencies AS ray
COPY . /src/
RUN uv pip install --no-deps /src && install /src/docker/bin/* /usr/local/bin/
USER 1000:1000
