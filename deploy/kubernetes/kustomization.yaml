# PostgreSQL, Redis and the bucket are yours to provide; see docs/howto/production.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: batchline
resources: [migrate.yaml, web.yaml, worker.yaml, autoscaler.yaml]
images:
  - {name: batchline, newName: registry.example.com/batchline, newTag: cpu}
configMapGenerator:
  - name: batchline
    literals:
      - BATCHLINE_ALLOWED_HOSTS=models.example.com
      - BATCHLINE_HTTPS=1
      - BATCHLINE_CACHE_BYTES=17179869184
