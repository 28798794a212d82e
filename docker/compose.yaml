# The Launchpad and Reverb program, one node to a container. See docs/docker.md.
#   docker compose -f docker/compose.yaml up --build --scale actor=4
name: qfleet

x-code: &code ${QFLEET_CODE:-../examples}:/code:ro

x-node: &node
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: launchpad
    args:
      PACKAGES: ${QFLEET_PACKAGES:-}
  init: true
  restart: on-failure:5
  logging: {driver: local}  # The default never drops old lines.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: [*code]
  healthcheck:
    test: find /tmp/healthy -mmin -1 | grep -q .
    interval: 10s
    start_period: 2m

# Nodes start in any order. `depends_on` is for `down`, which goes the other way: the learner
# takes its checkpoint while replay is still there.
services:
  replay:
    <<: *node
    command: >
      qfleet node replay --learner learner
      --run-dir /runs/${QFLEET_RUN:-default} --health-file /tmp/healthy
    volumes: [*code, "runs:/runs"]
    stop_grace_period: 5m

  learner:
    <<: *node
    command: >
      qfleet node learner ${QFLEET_ARGS:-cartpole} --actors ${QFLEET_ACTORS:-4}
      --run-dir /runs/${QFLEET_RUN:-default} --health-file /tmp/healthy
    volumes: [*code, "runs:/runs"]
    stop_grace_period: 5m
    depends_on: [replay]

  evaluator:
    <<: *node
    command: qfleet node evaluator --learner learner --health-file /tmp/healthy
    depends_on: [learner]

  actor:
    <<: *node
    command: qfleet node actor --learner learner --health-file /tmp/healthy
    depends_on: [learner]
    deploy:
      replicas: ${QFLEET_ACTORS:-4}

networks:
  default:
    internal: true  # Courier and Reverb have no authentication.

volumes:
  runs:
