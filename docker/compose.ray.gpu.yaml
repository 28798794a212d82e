# Gives the learner an NVIDIA GPU.
#   docker compose -f docker/compose.ray.yaml -f docker/compose.ray.gpu.yaml up --build
services:
  job:
    image: ${COMPOSE_PROJECT_NAME}-cuda
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: ray-cuda
      args:
        LAUNCHPAD_BASE:
        RAY_BASE:
        PACKAGES: ${QFLEET_PACKAGES:-}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
