# For a cluster that has Ray 2.61.0 and nothing else:
#   ray job submit --runtime-env jobs/runtime_env.yaml --working-dir . -- python jobs/train.py CONFIG
# raypipe itself arrives with the working directory. A cluster from cluster.yaml has these packages already.
config:
  setup_timeout_seconds: 1800 # Each node downloads torch and CUDA, which can outlast the default of 600.
pip: # Ray is here for its extras, and must be the cluster's version.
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
