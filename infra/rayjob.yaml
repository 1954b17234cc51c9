# `tnf run` on spot GPUs, for KubeRay 1.7 or later. Set the image, the bucket and the service
# account, which must be able to read the shards and to write the output.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tnf-run
spec:
  # A retry gets a new cluster and resumes from the bucket, so the output path must not change.
  entrypoint: tnf run s3://my-bucket/shards s3://my-bucket/run --minutes 30 --workers 4
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  runtimeEnvYAML: |
    env_vars:
      TNF_STORAGE_PATIENCE: "300"
      PYTHONUNBUFFERED: "1"
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      # Reachable from inside the Kubernetes cluster only.
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"
      template:
        metadata:
          annotations:
            karpenter.sh/do-not-disrupt: "true"
        spec:
          serviceAccountName: tnf
          securityContext:
            runAsNonRoot: true
          # Losing the head terminates the cluster. On GKE, remove this and taint spot pools.
          nodeSelector:
            karpenter.sh/capacity-type: on-demand
          containers:
            - name: head
              image: registry.example.com/tnf:0.2.0
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: spot-gpus
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: tnf
            securityContext:
              runAsNonRoot: true
            # Karpenter's label. On GKE, use cloud.google.com/gke-spot: "true".
            nodeSelector:
              karpenter.sh/capacity-type: spot
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: registry.example.com/tnf:0.2.0
                resources:
                  limits: {cpu: "14", memory: 48Gi, nvidia.com/gpu: "1"}
                  # Disk space for temporary copies of the worker's open shards.
                  requests: {ephemeral-storage: 40Gi}
      # `tnf tokenize` requests the custom resource `decode`, one for each CPU, when the GPU nodes
      # cannot decode their input fast enough.
      - groupName: spot-cpus
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams:
          resources: '"{\"decode\": 30}"'
        template:
          spec:
            serviceAccountName: tnf
            securityContext:
              runAsNonRoot: true
            nodeSelector:
              karpenter.sh/capacity-type: spot
            containers:
              - name: worker
                image: registry.example.com/tnf:0.2.0
                resources:
                  limits: {cpu: "30", memory: 56Gi}
                  requests: {ephemeral-storage: 180Gi}
