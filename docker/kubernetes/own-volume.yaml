# Gives the volume to qfleet's user, for storage that ignores fsGroup, as most shared storage does.
# It runs as root, so apply it before the namespace enforces the restricted level.
apiVersion: batch/v1
kind: Job
metadata:
  name: qfleet-own-volume
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: chown
          image: registry.example.com/qfleet:launchpad
          command: [chown, "1000:1000", /runs]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: qfleet-runs}
