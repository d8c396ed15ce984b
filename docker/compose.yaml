# See docs/docker.md.
name: tunepool

x-common: &common
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args: [PACKAGES, PYTHON_VERSION, TORCH_VERSION, TRITON_VERSION]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 40s # the coordinator drains for 25 s

services:
  # Makes the keys that are missing, as the user that will read them.
  keys:
    <<: *common
    command:
      - sh
      - -euc
      - |
        pair() {
          test -e "$$1.key_secret" || tunepool keygen "$$1"
          test ! -e "$$1.key" || mv "$$1.key" "$$2"
        }
        pair /keys/coordinator/coordinator /keys/public
        pair /keys/node/node /keys/allowed
    healthcheck:
      disable: true
    network_mode: none
    volumes:
      - allowed-keys:/keys/allowed
      - coordinator-secret:/keys/coordinator
      - node-secret:/keys/node
      - public-key:/keys/public

  # One for each host, with all of its GPUs. It waits for its coordinator.
  node:
    <<: *common
    # The name forbids scaling: containers share no locks, so two on one GPU would spoil each other's timings.
    container_name: tunepool-node
    command: tunepool worker
    depends_on:
      keys:
        condition: service_completed_successfully
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
    environment:
      TUNEPOOL_ADDRESS: tcp://${COORDINATOR_HOST:-coordinator}:5555
      TUNEPOOL_DEVICES: ${NODE_DEVICES:-all}
      TUNEPOOL_KEY: /keys/node/node.key_secret
      TUNEPOOL_SERVER_KEY: /keys/public/coordinator.key
    # Status and warnings call a node by its host name, which would otherwise be the container's random id.
    hostname: ${NODE_NAME:-node}
    restart: unless-stopped
    volumes:
      - node-secret:/keys/node:ro
      - public-key:/keys/public:ro
      - triton-cache:/cache

  # It has no workers, so no client's code runs beside its secret. The Unix socket is for the health check.
  coordinator:
    <<: *common
    command: >-
      tunepool serve --devices none --cores 0
      --listen tcp://0.0.0.0:5555 --listen ipc:///run/tunepool/socket
      --key /keys/coordinator/coordinator.key_secret --allow /keys/allowed
      --metrics 0.0.0.0:9555
    depends_on:
      keys:
        condition: service_completed_successfully
      node: # so that it is stopped first, and drains while it still has the GPUs
        condition: service_started
    ports:
      - "5555:5555"
      - "127.0.0.1:9555:9555" # metrics ask for no key
    restart: unless-stopped
    volumes:
      - allowed-keys:/keys/allowed:ro
      - coordinator-secret:/keys/coordinator:ro
      - store:/store

volumes:
  allowed-keys:
  coordinator-secret:
  node-secret:
  public-key:
  store:
  triton-cache:
