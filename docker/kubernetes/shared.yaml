apiVersion: v1
kind: ConfigMap
metadata:
  name: hana
data:
  HANA_HOST: 0.0.0.0
  HANA_PORT: "50051"
  HANA_METRICS_PORT: "9464"
  HANA_THREADS: "1"
  HANA_CHANNEL: hana-channel:50051
  HANA_RECEIVER: hana-receiver:50051
  # The policy below is what makes this network trusted.
  HANA_TRUSTED_NETWORK: "1"
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: hana
spec:
  podSelector:
    matchLabels: {app: hana-jscc}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
      ports:
        - {port: 50051}
    - from:
        - namespaceSelector: {}
      ports:
        - {port: 9464}
