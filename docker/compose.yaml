# The Launchpad and Reverb program, one node to a container. See docs/docker.md.
#   docker compose -f docker/compose.yaml up --build
name: qfleet

x-code: &code ${QFLEET_CODE:-../examples}:/code:ro

x-node: &node
  image: ${COMPOSE_PROJECT_NAME}-node  # Built once, by replay.
  pull_policy: never
  platform: linux/amd64  # Launchpad and Reverb have no wheels for ARM.
  init: true
  restart: on-failure:5
  logging: {driver: local}  # The default never drops old lines.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck:
    test: find /tmp/healthy -mmin -1 | grep -q .
    interval: 10s
    retries: 1  # The test has allowed a minute already.
    start_period: 2m

# Nodes start in any order. `depends_on` is for `down`, which goes the other way: the learner
# takes its checkpoint while replay is still there.
services:
  replay:
    <<: *node
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: launchpad
      args:
        LAUNCHPAD_BASE:
        PACKAGES: ${QFLEET_PACKAGES:-}
    command: >
      qfleet node replay --learner learner --run-dir /runs/${QFLEET_RUN:-default}
      --secret-file /cluster/secret --health-file /tmp/healthy
    volumes: [*code, "cluster:/cluster", "runs:/runs"]
    stop_grace_period: 5m

  learner:
    <<: *node
    command: >
      tell-result ${COMPOSE_PROJECT_NAME} learner /runs/${QFLEET_RUN:-default}
      qfleet node learner ${QFLEET_ARGS:-cartpole} --actors ${QFLEET_ACTORS:-4}
      --run-dir /runs/${QFLEET_RUN:-default}
      --secret-file /cluster/secret --health-file /tmp/healthy
    volumes: [*code, "cluster:/cluster", "runs:/runs"]
    stop_grace_period: 5m
    depends_on: [replay]

  evaluator:
    <<: *node
    command: >
      qfleet node evaluator --learner learner
      --secret-file /cluster/secret --health-file /tmp/healthy
    volumes: [*code, "cluster:/cluster", "parameters:/dev/shm"]
    depends_on: [learner]

  actor:
    <<: *node
    command: >
      qfleet node actor --learner learner
      --secret-file /cluster/secret --health-file /tmp/healthy
    volumes: [*code, "cluster:/cluster", "parameters:/dev/shm"]
    mem_limit: ${QFLEET_MEMORY_LIMIT:-0}
    memswap_limit: ${QFLEET_MEMORY_LIMIT:-0}  # With this, no swap.
    depends_on: [learner]
    deploy:
      replicas: ${QFLEET_ACTORS:-4}

networks:
  default:
    internal: true  # Nothing between the nodes is encrypted.

volumes:
  cluster:  # The run's secret, which the learner makes.
  parameters:  # Shared, so that the actors of this host fetch each version once.
    driver_opts: {type: tmpfs, device: tmpfs, o: "mode=1777"}
  runs:
