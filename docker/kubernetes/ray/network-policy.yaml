# Ray sends its token in the clear and looks for cloud metadata, so its pods keep to themselves.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: qfleet-ray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: qfleet-ray}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: qfleet-ray}
    - from:  # The operator asks the dashboard how the job is doing.
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {port: 8265}
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: qfleet-ray}
    - ports:  # DNS.
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
