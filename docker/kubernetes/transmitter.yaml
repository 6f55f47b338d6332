apiVersion: apps/v1
kind: Deployment
metadata:
  name: hana-transmitter
spec:
  replicas: 2
  selector:
    matchLabels: {app: hana-jscc, service: transmitter}
  template:
    metadata:
      labels: {app: hana-jscc, service: transmitter}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      # Kubernetes would otherwise set variables such as HANA_CHANNEL_PORT in every pod.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: transmitter
          image: hana-jscc
          command: [hana-server, transmitter]
          envFrom:
            - configMapRef: {name: hana}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          resources:
            requests: {cpu: "1", memory: 1536Mi}
            limits: {memory: 8Gi}
          startupProbe: {grpc: {port: 50051}, periodSeconds: 2, failureThreshold: 90}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 50051}, periodSeconds: 20, timeoutSeconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: hana-transmitter
spec:
  # Headless, so that gRPC sees every replica and balances call by call.
  clusterIP: None
  selector: {app: hana-jscc, service: transmitter}
  ports:
    - {name: grpc, port: 50051}
