# It needs no Service: each shard tells the learner its own address.
apiVersion: batch/v1
kind: Job
metadata:
  name: qfleet-replay
spec:
  completionMode: Indexed
  completions: 1  # Keep both equal to the learner's --shards.
  parallelism: 1
  template:
    spec:
      terminationGracePeriodSeconds: 300  # For the checkpoint.
      containers:
        - name: node
          command: [qfleet, node, replay]
          args:
            - --learner=qfleet-learner
            - --shard=$(JOB_COMPLETION_INDEX)
            - --run-dir=/runs/default
            - --secret-file=/secret/secret
            - --health-file=/tmp/healthy
          resources:
            requests: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: qfleet-runs}
