# A Ray cluster on AWS: a CPU head, CPU nodes that come and go with the data work, and GPU nodes for training.
#
# It needs two instance profiles in your account. docs/reference/clusters.md has their rights, and the commands.
cluster_name: raypipe
auth_mode: token # `ray up` copies this machine's token to the nodes.
max_workers: 12
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  container_name: ray
  image: rayproject/ray:2.61.0-py311-cpu
  pull_before_run: true
  run_options: [--ulimit nofile=65536:65536] # No --shm-size: the launcher fits it to each node's memory.

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # Data tasks that ask for a CPU stay off the head.
    node_config:
      InstanceType: m7i.2xlarge
      # The launcher's own image is an Ubuntu 18.04, whose driver is too old for torch's CUDA 13.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # The launcher's own role is for the head alone, and may not hand one to a worker, which then cannot reach S3.
      IamInstanceProfile: {Name: raypipe-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  data:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: c7i.4xlarge
      ImageId: *image
      IamInstanceProfile: {Name: raypipe-worker}
      BlockDeviceMappings: *disk
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    docker:
      worker_image: rayproject/ray:2.61.0-py311-gpu
    node_config:
      InstanceType: g6.12xlarge
      ImageId: *image
      IamInstanceProfile: {Name: raypipe-worker}
      BlockDeviceMappings: *disk

# Set here because the launcher's own defaults install a nightly Ray, and open the dashboard to every address.
# raypipe itself arrives with each job's working directory.
setup_commands:
  - >-
    pip install backports.zstd==1.9.0 duckdb==2.0.1 fastokens==0.3.5 filelock==4.7.0 fsspec==2026.9.0
    huggingface_hub==2.8.0 jinja2==3.1.6 numba==0.68.1 numpy==2.4.6 pyarrow==27.0.0 pydantic==2.14.4 pyyaml==6.0.5
    'ray[data,train,default]==2.61.0' rich==15.0.0 tenacity==9.2.1 tokenizers==0.23.3 torch==2.13.0 transformers==5.27.1
    typer==0.29.5
head_setup_commands:
  - pip install boto3==1.45.8
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
