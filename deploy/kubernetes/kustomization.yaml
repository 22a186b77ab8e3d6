apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [api.yaml, worker.yaml, scaling.yaml]
images:
  - {name: my-agents, newName: my-agents, newTag: "1"} # your image, made FROM the Dockerfile's
