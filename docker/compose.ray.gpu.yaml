# Gives the learner an NVIDIA GPU.
#   docker compose -f docker/compose.ray.yaml -f docker/compose.ray.gpu.yaml up --build
services:
  job:
    build:
      target: ray-cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
