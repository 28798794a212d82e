# From the root of the checkout: docker build -f docker/Dockerfile --target ray -t qfleet:ray .
# The targets are launchpad, ray, launchpad-cuda and ray-cuda. Without BuildKit, every stage above
# the target is built too, so they are in that order.

# Any Debian or Ubuntu with Python and pip will do. Launchpad needs 3.10, with its shared library.
ARG LAUNCHPAD_BASE=python:3.10.19-slim-bookworm
ARG RAY_BASE=python:3.12.12-slim-bookworm

# The layers are dependencies, PACKAGES and qfleet, so that a change rebuilds as little as it can.
# For the same reason, a stage cuts the tools' settings out of pyproject.toml.
# There is no virtual environment: KubeRay's login shell would drop it from PATH.
# A new volume takes the owner of the folder that it is mounted on, so those are made here.
# qfleet notes in XDG_STATE_HOME which code its user has run, and a new container needs that too.
# The user is a number, because that is how Kubernetes can tell that it is not root.

FROM ${LAUNCHPAD_BASE} AS launchpad-requirements
COPY pyproject.toml constraints/launchpad.txt /src/
RUN sed -i -n '/^\[project]/,/^\[project.scripts]/p' /src/pyproject.toml

FROM ${LAUNCHPAD_BASE} AS launchpad-dependencies
ENV PYTHONUNBUFFERED=1 UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 \
    UV_CONSTRAINT=/src/launchpad.txt XDG_STATE_HOME=/runs/.state
WORKDIR /code
CMD ["qfleet", "doctor"]
COPY --from=launchpad-requirements /src /src
# TensorFlow's C++ headers are 7,000 files that nothing reads.
RUN useradd --create-home --uid 1000 qfleet && install -d -o qfleet -g qfleet /code /runs /cluster \
    && python -m pip install --no-cache-dir --constraint $UV_CONSTRAINT uv \
    && uv pip install --requirement /src/pyproject.toml --extra launchpad \
    && rm -rf /usr/local/lib/python3.10/*-packages/tensorflow/include

FROM ${LAUNCHPAD_BASE} AS launchpad-source
COPY . /src/
RUN python -m pip install --no-cache-dir --no-deps --root /out /src \
    && install -D --target-directory /out/usr/local/bin /src/docker/bin/*

FROM launchpad-dependencies AS launchpad
# More to install, for your environment.
ARG PACKAGES=
RUN uv pip install --requirement /src/pyproject.toml --extra launchpad ${PACKAGES}
USER 1000:1000
COPY --from=launchpad-source /out /

FROM ${RAY_BASE} AS ray-requirements
COPY pyproject.toml constraints/python-3.11-and-later.txt /src/
RUN sed -i -n '/^\[project]/,/^\[project.scripts]/p' /src/pyproject.toml

FROM ${RAY_BASE} AS ray-dependencies
ENV PYTHONUNBUFFERED=1 UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 \
    UV_CONSTRAINT=/src/python-3.11-and-later.txt RAY_USAGE_STATS_ENABLED=0 XDG_STATE_HOME=/runs/.state
WORKDIR /code
CMD ["qfleet", "doctor"]
COPY --from=ray-requirements /src /src
# KubeRay's probes call wget.
RUN useradd --create-home --uid 1000 qfleet && install -d -o qfleet -g qfleet /code /runs /cluster \
    && apt-get update && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && python -m pip install --no-cache-dir --constraint $UV_CONSTRAINT uv \
    && uv pip install --requirement /src/pyproject.toml --extra ray

FROM ${RAY_BASE} AS ray-source
COPY . /src/
RUN python -m pip install --no-cache-dir --no-deps --root /out /src \
    && install -D --target-directory /out/usr/local/bin /src/docker/bin/*

FROM ray-dependencies AS ray
ARG PACKAGES=
RUN uv pip install --requirement /src/pyproject.toml --extra ray ${PACKAGES}
USER 1000:1000
COPY --from=ray-source /out /

# JAX's wheels bring CUDA's libraries, and the host brings the driver. GKE mounts it in a folder
# that is not on the library path.

FROM launchpad-dependencies AS launchpad-cuda
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN uv pip install --requirement /src/pyproject.toml --extra launchpad --extra cuda
ARG PACKAGES=
RUN uv pip install --requirement /src/pyproject.toml --extra launchpad --extra cuda ${PACKAGES}
USER 1000:1000
COPY --from=launchpad-source /out /

FROM ray-dependencies AS ray-cuda
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN uv pip install --requirement /src/pyproject.toml --extra ray --extra cuda
ARG PACKAGES=
RUN uv pip install --requirement /src/pyproject.toml --extra ray --extra cuda ${PACKAGES}
USER 1000:1000
COPY --from=ray-source /out /

# What is built when no target is named.
FROM ray
