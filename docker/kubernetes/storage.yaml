# Apart from the other manifests, so that deleting them keeps the runs.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: qfleet-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 20Gi
