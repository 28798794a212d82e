# Gives the learner an NVIDIA GPU.
#   docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up --build
services:
  learner:
    build:
      target: launchpad-cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
