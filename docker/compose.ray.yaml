# A Ray cluster that lives as long as one run. See docs/docker.md.
#   docker compose -f docker/compose.ray.yaml up --build
name: qfleet-ray

x-code: &code ${QFLEET_CODE:-../examples}:/code:ro

x-node: &node
  image: ${COMPOSE_PROJECT_NAME}-node  # Built once, by head.
  pull_policy: never
  init: true
  restart: on-failure:5
  logging: {driver: local}  # The default never drops old lines.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  shm_size: 1gb  # For Ray's object store.
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN_PATH: /cluster/token  # The head makes a random one.
    RAY_USAGE_STATS_ENABLED: "0"
    RAY_health_check_failure_threshold: "15"  # With 5, a 30 s partition costs the node.
  volumes: [*code, "cluster:/cluster"]
  healthcheck: &health
    test: ray-health 6380  # The raylet's port, which ray-service sets.
    interval: 5s
    retries: 4
    start_period: 2m

services:
  head:
    <<: *node
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: ray
      args:
        LAUNCHPAD_BASE:  # Only a builder without BuildKit needs it.
        RAY_BASE:
        PACKAGES: ${QFLEET_PACKAGES:-}
    command: ray-service head --port 6379 --num-cpus 0 --include-dashboard false
    healthcheck:
      <<: *health
      test: ray-health 6379 6380

  worker:
    <<: *node
    # Each has room for every actor, so that those of a lost worker can move.
    command: ray-service worker --address head:6379 --num-cpus ${QFLEET_ACTORS:-4}
    mem_limit: ${QFLEET_MEMORY_LIMIT:-0}
    memswap_limit: ${QFLEET_MEMORY_LIMIT:-0}  # With this, no swap.
    depends_on:
      head: {condition: service_healthy}
    deploy:
      replicas: 2

  # The driver and the learner. `down` stops it first, so Ray is still up for the checkpoint.
  job:
    <<: *node
    command: >
      tell-result ${COMPOSE_PROJECT_NAME} job /runs/${QFLEET_RUN:-default}
      ray-service job head:6379
      qfleet train ${QFLEET_ARGS:-cartpole} --resume --run-dir /runs/${QFLEET_RUN:-default}
      --launch ray --address head:6379 --actors ${QFLEET_ACTORS:-4}
    volumes: [*code, "cluster:/cluster", "runs:/runs"]
    healthcheck:
      <<: *health
      test: ray-health 6380 && find /runs/${QFLEET_RUN:-default}/metrics.jsonl -mmin -1 | grep -q .
    stop_grace_period: 5m
    depends_on:
      head: {condition: service_healthy}
      worker: {condition: service_started}  # Or one that fails once would end `up`.

networks:
  default:
    internal: true  # The token is sent in the clear, and Ray looks for cloud metadata.

volumes:
  cluster:
  runs:
