FROM docker.io/prom/prometheus:v3.16.0
# Copied, not mounted: Prometheus runs as another user, so a strict host umask would deny it access.
COPY --chmod=0644 prometheus.yml /etc/prometheus/prometheus.yml
