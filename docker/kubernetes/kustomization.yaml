apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [shared.yaml, transmitter.yaml, channel.yaml, receiver.yaml]
images:
  # Push the image built from docker/Dockerfile to your registry, and name it here.
  - {name: hana-jscc, newName: hana-jscc, newTag: 0.2.0}
