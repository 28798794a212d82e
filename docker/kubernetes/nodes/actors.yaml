apiVersion: batch/v1
kind: Job
metadata:
  name: qfleet-actor
spec:
  parallelism: 8  # May change during a run.
  template:
    spec:
      containers:
        - name: node
          command: [qfleet, node, actor]
          args: [--learner=qfleet-learner, --secret-file=/secret/secret, --health-file=/tmp/healthy]
          resources:
            requests: {cpu: "1", memory: 1Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: qfleet-evaluator
spec:
  template:
    spec:
      containers:
        - name: node
          command: [qfleet, node, evaluator]
          args: [--learner=qfleet-learner, --secret-file=/secret/secret, --health-file=/tmp/healthy]
          resources:
            requests: {cpu: "1", memory: 1Gi}
