# `kubectl apply -k deploy`; see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes/guests.yaml
  - kubernetes/replicas.yaml
  - kubernetes/router.yaml
images:
  # Name the image that you built from deploy/Dockerfile and pushed.
  - name: ws-host
    newName: registry.example/ws-host
    newTag: 0.1.0
configMapGenerator:
  # Its name holds a digest, so a change restarts the routers.
  - name: ws-host-router
    files: [haproxy.cfg]
  # Its name is fixed, so the replicas reload a change while they run.
  - name: ws-host-config
    files: [kubernetes/server.yaml]
    options: {disableNameSuffixHash: true}
