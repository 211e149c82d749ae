# The cluster of cluster.yaml as a job for KubeRay 1.6 or newer: kubectl apply -f jobs/rayjob.yaml
# It expects a ReadWriteMany volume claim called `raypipe`, with a checkout of raypipe in raypipe/ and your config in
# pipeline.yaml. Checkpoints go to runs/ there. See docs/reference/clusters.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raypipe-train
spec:
  entrypoint: >-
    python /shared/raypipe/jobs/train.py /shared/pipeline.yaml --workers 8 --use-gpu --storage /shared/runs
    --checkpoint-every 1000
  backoffLimit: 3 # A lost head ends the job. Each retry gets a new cluster, and goes on from the last checkpoint.
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      PYTHONPATH: /shared/raypipe
    config:
      setup_timeout_seconds: 1800 # Each pod downloads torch and CUDA, which can outlast the default of 600.
    pip:
      - backports.zstd==1.9.0
      - duckdb==2.0.1
      - fastokens==0.3.5
      - filelock==4.7.0
      - fsspec==2026.9.0
      - huggingface_hub==2.8.0
      - jinja2==3.1.6
      - numba==0.68.1
      - numpy==2.4.6
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - pyyaml==6.0.5
      - ray[data,train,default]==2.61.0
      - rich==15.0.0
      - tenacity==9.2.1
      - tokenizers==0.23.3
      - torch==2.13.0
      - transformers==5.27.1
      - typer==0.29.5
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token} # Ray does not start without a token. KubeRay makes one, and gives it to every pod.
    enableInTreeAutoscaling: true
    autoscalerOptions: {idleTimeoutSeconds: 600} # A new pod has to install the packages again.
    headGroupSpec:
      serviceType: ClusterIP # The dashboard is reachable inside the Kubernetes cluster only.
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: ray
              image: rayproject/ray:2.61.0-py311-cpu
              env: # The wait for the job's start includes the head's installing.
                - {name: RAY_JOB_START_TIMEOUT_SECONDS, value: "2400"}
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
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            volumes: *volumes
