# Laid over each Job. They are Jobs because a node exits when the run ends, and must stay ended.
apiVersion: batch/v1
kind: Job
metadata:
  name: every-node
spec:
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: Ignore  # An eviction is not the node's fault.
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore  # Nor is being told to stop, as when its pod is deleted.
        onExitCodes: {operator: In, values: [130]}
      - action: FailJob  # Bad input stays bad.
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels:
        app.kubernetes.io/part-of: qfleet-nodes
    spec:
      restartPolicy: Never
      nodeSelector: {kubernetes.io/arch: amd64}  # Launchpad and Reverb have no wheels for ARM.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch  # Or each start would open a private config to the group.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: node
          image: qfleet
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # There is no liveness probe: a long compilation or save also leaves the file untouched,
          # and a node restarts its own worker.
          readinessProbe:
            exec:
              command: [sh, -c, find /tmp/healthy -mmin -1 | grep -q .]
            timeoutSeconds: 5
          volumeMounts:
            - {name: code, mountPath: /code}
            - {name: secret, mountPath: /secret, readOnly: true}
      volumes:
        - name: code
          configMap: {name: qfleet-code, optional: true}
        - name: secret
          secret: {secretName: qfleet-secret, defaultMode: 0440}  # Read through fsGroup.
