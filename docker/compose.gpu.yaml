# Gives each node its own GPUs, one for each of its ranks. Needs the NVIDIA Container Toolkit.
#
#   docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up --build
x-gpus: &gpus
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]
  ulimits:
    memlock: -1 # pinned host memory

services:
  node0:
    <<: *gpus
    environment:
      - CUDA_VISIBLE_DEVICES=${NODE0_GPUS:-0,1}
  node1:
    <<: *gpus
    environment:
      - CUDA_VISIBLE_DEVICES=${NODE1_GPUS:-2,3}
