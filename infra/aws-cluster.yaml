# An autoscaling cluster of spot GPUs: ray up infra/aws-cluster.yaml
# Set the image, the region and the instance profiles. Your user and the head's profile need
# ssm:GetParameters to resolve ImageId. `ray up` copies the token in ~/.ray/auth_token to the
# nodes, and creates one if there is none.
cluster_name: tnf
max_workers: 16
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  # Ray's default security group allows only SSH from outside the cluster.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/tnf:0.2.0
  container_name: tnf
  run_options:
    - --ulimit nofile=65536:65536
    # Ray passes only --runtime=nvidia, which exposes no GPU without this. It is not set in the
    # image, where it would expose every GPU of a Kubernetes node to pods that requested none.
    - --env NVIDIA_VISIBLE_DEVICES=all

head_node_type: head
available_node_types:
  # On-demand, because losing the head node terminates the cluster and every job on it.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # The Deep Learning Base AMI has Docker, NVIDIA's container toolkit and a driver for CUDA 13.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: tnf-head}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  spot-gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g6.4xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: tnf-worker}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  # `tnf tokenize` requests the custom resource `decode`, one for each CPU, when the GPU nodes
  # cannot decode their input fast enough.
  spot-cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 32, decode: 32}
    node_config:
      InstanceType: c7a.8xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: tnf-worker}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}

# The image has all dependencies; Ray's default setup commands would install more packages.
setup_commands: []
head_setup_commands: []

# The dashboard listens on loopback; `ray dashboard infra/aws-cluster.yaml` tunnels to it.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
