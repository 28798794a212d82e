# One run on a Ray cluster of its own. It needs the KubeRay operator, 1.6 or later.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rayjob.yaml, network-policy.yaml]
images:
  - name: qfleet
    newName: registry.example.com/qfleet
    newTag: ray
