# Workers and gateways. PostgreSQL, Temporal and two Secrets are yours: see docs/production.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [worker.yaml, gateway.yaml]

images:
  - {name: handrail, newName: registry.example.com/handrail, newTag: 0.1.0}

configMapGenerator:
  - name: handrail
    literals:
      - HANDRAIL_STORE=postgresql://handrail@postgres:5432/handrail
      - TEMPORAL_ADDRESS=temporal-frontend:7233
      - TEMPORAL_NAMESPACE=handrail
      - HANDRAIL_GATEWAY__PUBLIC_URL=https://handrail.example.com
      - HANDRAIL_LOG_FORMAT=json

patches:
  - {path: pod.yaml, target: {kind: Deployment}}
