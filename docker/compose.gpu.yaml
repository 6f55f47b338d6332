# docker compose -f compose.yaml -f docker/compose.gpu.yaml up --build
x-gpu: &gpu
  build:
    context: .
    dockerfile: docker/Dockerfile
    args:
      TORCH: torch==2.16.0
  environment:
    HANA_DEVICE: cuda
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 1, capabilities: [gpu]}

x-gpu-service: &gpu-service
  <<: *gpu
  depends_on:
    gpu-check: {condition: service_completed_successfully}

services:
  # It runs once. With an unusable GPU it prints the requirement and fails, so the services, which
  # would be restarted indefinitely, never start.
  gpu-check:
    <<: *gpu
    command: [hana-models, profile, hana-plus, --device, cuda, --size, 32x32, --repeats, "1"]
    restart: "no"
    platform: linux/amd64
    network_mode: none
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    read_only: true
    tmpfs: [/tmp]
  transmitter: *gpu-service
  receiver: *gpu-service
