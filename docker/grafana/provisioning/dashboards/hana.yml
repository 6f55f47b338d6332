apiVersion: 1
providers:
  - name: hana-jscc
    type: file
    options:
      path: /etc/grafana/dashboards
