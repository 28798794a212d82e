apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: qfleet
spec:
  entrypoint: qfleet train cartpole --resume --run-dir /runs/default --launch ray --actors 8
  backoffLimit: 3  # Each try gets a new cluster, and goes on from the last checkpoint.
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    metadata: &metadata
      labels:
        app.kubernetes.io/part-of: qfleet-ray
    spec:
      restartPolicy: Never
      securityContext: &pod-security
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: qfleet
          securityContext: &container-security
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token  # The operator makes a random one, in a Secret.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # Keeps actors away from the learner.
      template:
        metadata: *metadata
        spec:
          securityContext: *pod-security
          containers:
            - name: head
              image: qfleet
              securityContext: *container-security
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # With 5, a 30 s partition costs the node.
                - {name: RAY_health_check_failure_threshold, value: "15"}
                # `ray job stop` would otherwise allow the checkpoint 3 s.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "300"}
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: code, mountPath: /code}
                - {name: runs, mountPath: /runs}
          volumes:
            - &code
              name: code
              configMap: {name: qfleet-code, optional: true}
            - name: runs
              persistentVolumeClaim: {claimName: qfleet-runs}
    workerGroupSpecs:
      - groupName: actors
        replicas: 2
        minReplicas: 0
        maxReplicas: 100
        rayStartParams: {}
        template:
          metadata: *metadata
          spec:
            securityContext: *pod-security
            containers:
              - name: worker
                image: qfleet
                securityContext: *container-security
                resources:
                  limits: {cpu: "4", memory: 4Gi}  # One actor to a CPU.
                volumeMounts:
                  - {name: code, mountPath: /code}
            volumes: [*code]
