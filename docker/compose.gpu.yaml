# Gives the learner an NVIDIA GPU.
#   docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up --build
services:
  learner:
    image: ${COMPOSE_PROJECT_NAME}-cuda
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: launchpad-cuda
      args:
        LAUNCHPAD_BASE:
        PACKAGES: ${QFLEET_PACKAGES:-}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
