apiVersion: apps/v1
kind: Deployment
metadata:
  name: hana-channel
spec:
  replicas: 2
  selector:
    matchLabels: {app: hana-jscc, service: channel}
  template:
    metadata:
      labels: {app: hana-jscc, service: channel}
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
        - name: channel
          image: hana-jscc
          command: [hana-channel]
          envFrom:
            - configMapRef: {name: hana}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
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
  name: hana-channel
spec:
  # Headless, so that gRPC sees every replica and balances call by call.
  clusterIP: None
  selector: {app: hana-jscc, service: channel}
  ports:
    - {name: grpc, port: 50051}
