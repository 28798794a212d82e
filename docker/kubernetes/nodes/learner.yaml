apiVersion: batch/v1
kind: Job
metadata:
  name: qfleet-learner
spec:
  template:
    metadata:
      labels:
        app.kubernetes.io/name: qfleet-learner
    spec:
      terminationGracePeriodSeconds: 300  # For the checkpoint.
      containers:
        - name: node
          command: [qfleet, node, learner]
          args:
            - cartpole
            - --actors=8
            - --shards=1
            - --run-dir=/runs/default
            - --secret-file=/secret/secret
            - --health-file=/tmp/healthy
          resources:
            requests: {cpu: "2", memory: 2Gi}
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: qfleet-runs}
---
apiVersion: v1
kind: Service
metadata:
  name: qfleet-learner
spec:
  publishNotReadyAddresses: true  # Replay must reach the learner before the run can start.
  selector:
    app.kubernetes.io/name: qfleet-learner
  ports:
    - {name: courier, port: 7700}
