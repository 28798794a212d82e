# Only the run's own pods may reach its ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: qfleet-nodes
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: qfleet-nodes}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: qfleet-nodes}
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: qfleet-nodes}
    - ports:  # DNS.
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
