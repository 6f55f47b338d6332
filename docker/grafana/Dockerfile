FROM docker.io/grafana/grafana:13.3.1
# Copied, not mounted: Grafana runs as another user, so a strict host umask would deny it access.
# The mode also applies to the directories, which must stay searchable.
COPY --chmod=0755 provisioning /etc/grafana/provisioning
COPY --chmod=0755 dashboards /etc/grafana/dashboards
