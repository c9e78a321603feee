apiVersion: v1
kind: Service
metadata:
  name: api
spec:
  selector: {app.kubernetes.io/component: api}
  ports:
    - {name: grpc, port: 7470}
    - {name: dashboard, port: 7472}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: api}
  template:
    metadata:
      labels: {app.kubernetes.io/component: api}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: api}
      containers:
        - name: api
          image: slotwise
          args: [slotwise, serve, api, --listen, "0.0.0.0:7470", --web-listen, "0.0.0.0:7472"]
          env:
            - name: SLOTWISE_DATABASE_URL
              valueFrom: {secretKeyRef: {name: slotwise, key: database-url}}
            - {name: SLOTWISE_TLS_CA, value: /trust/ca.pem}
            - {name: SLOTWISE_TLS_CERT, value: /keys/tls.crt}
            - {name: SLOTWISE_TLS_KEY, value: /keys/tls.key}
            - {name: SLOTWISE_METRICS_LISTEN, value: "0.0.0.0:7473"}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: dashboard, containerPort: 7472}
            - {name: metrics, containerPort: 7473}
          # Kubernetes' own gRPC probe cannot speak TLS.
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            tcpSocket: {port: grpc}
          livenessProbe:
            exec:
              command: [slotwise, health, --alive, "localhost:7470"]
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: trust, mountPath: /trust, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: slotwise-keys, defaultMode: 0440}
        - name: trust
          secret: {secretName: slotwise-trust}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: api
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: api}
