# The cluster of cluster.yaml as a KubeRay job: kubectl apply -f jobs/rayjob.yaml
# It expects a ReadWriteMany volume claim called `raypipe`, with a checkout of raypipe in raypipe/ and your config in
# pipeline.yaml. Checkpoints go to runs/ there, so applying this again goes on from the last one.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raypipe-train
spec:
  entrypoint: >-
    python /shared/raypipe/jobs/train.py /shared/pipeline.yaml --workers 8 --use-gpu --storage /shared/runs
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      PYTHONPATH: /shared/raypipe
    pip:
      - backports.zstd==1.9.0
      - duckdb==2.0.1
      - fastokens==0.3.5
      - huggingface_hub==2.8.0
      - numba==0.68.1
      - numpy==2.4.6
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - rich==15.0.0
      - tokenizers==0.23.3
      - torch==2.13.0
      - transformers==5.27.1
      - typer==0.29.5
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    headGroupSpec:
      serviceType: ClusterIP # The dashboard is reachable inside the Kubernetes cluster only.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray
              image: rayproject/ray:2.61.0-py311-cpu
              resources:
                limits: {cpu: 4, memory: 16Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - {name: shared, persistentVolumeClaim: {claimName: raypipe}}
    workerGroupSpecs:
      - groupName: data
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: rayproject/ray:2.61.0-py311-cpu
                resources:
                  limits: {cpu: 14, memory: 28Gi}
                volumeMounts: *mounts
            volumes: *volumes
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: rayproject/ray:2.61.0-py311-gpu
                resources:
                  limits: {cpu: 44, memory: 160Gi, nvidia.com/gpu: 4}
                volumeMounts: *mounts
            volumes: *volumes
