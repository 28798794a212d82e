# The Launchpad and Reverb program, one node to a pod. See docs/docker.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [learner.yaml, replay.yaml, actors.yaml, network-policy.yaml]
patches:
  - path: every-node.yaml
    target: {kind: Job}
images:
  - name: qfleet
    newName: registry.example.com/qfleet
    newTag: launchpad
