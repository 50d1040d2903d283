# A two-node job on one host:
#
#   docker compose -f docker/compose.yaml up --build
#
# OVERRIDES holds the job's overrides, and RUN names its folder in the volume. The same RUN resumes.
x-node: &node
  image: pipeloom
  environment:
    # Names without values: each is passed on from your shell, if it is set there.
    - WANDB_API_KEY
    - WANDB_BASE_URL
    - WANDB_MODE
    - HF_TOKEN
  volumes:
    - runs:/runs
  shm_size: 8gb # NCCL's buffers do not fit in the default 64 MB
  stop_grace_period: 5m # on `stop`, time to end the step and save

services:
  node0:
    <<: *node
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-debian:bookworm-slim}
    command: >-
      launch.nnodes=2 launch.node_rank=0 launch.rendezvous=node0:29500 launch.max_restarts=3
      run.dir=/runs/${RUN:-two-nodes} ${OVERRIDES:-+experiment=llama_pp4}
  node1:
    <<: *node
    pull_policy: never # node0 builds the image
    depends_on:
      - node0
    command: >-
      launch.nnodes=2 launch.node_rank=1 launch.rendezvous=node0:29500 launch.max_restarts=3
      run.dir=/runs/${RUN:-two-nodes} ${OVERRIDES:-+experiment=llama_pp4}

volumes:
  runs:
    name: pipeloom-runs
