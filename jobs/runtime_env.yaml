# For a cluster that has Ray and nothing else:
#   ray job submit --runtime-env jobs/runtime_env.yaml --working-dir . -- python jobs/train.py CONFIG
# raypipe itself arrives with the working directory. A cluster from cluster.yaml has these packages already.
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
