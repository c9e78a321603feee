# One replica leads the pool and the other stands by. Callers learn the leader's own address from
# the database, so each pod needs a name that the certificate covers, and no load balancer.
apiVersion: v1
kind: Service
metadata:
  name: backend
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: backend}
  ports:
    - {name: grpc, port: 7471}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: backend
spec:
  replicas: 2
  serviceName: backend
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/component: backend}
  template:
    metadata:
      labels: {app.kubernetes.io/component: backend}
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
            matchLabels: {app.kubernetes.io/component: backend}
      containers:
        - name: backend
          image: slotwise
          args: [slotwise, serve, backend, --listen, "0.0.0.0:7471"]
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: SLOTWISE_ADVERTISE, value: "$(POD).backend.$(NAMESPACE).svc:7471"}
            - {name: SLOTWISE_POOL, value: default}
            - name: SLOTWISE_DATABASE_URL
              valueFrom: {secretKeyRef: {name: slotwise, key: database-url}}
            - {name: SLOTWISE_TLS_CA, value: /trust/ca.pem}
            - {name: SLOTWISE_TLS_CERT, value: /keys/tls.crt}
            - {name: SLOTWISE_TLS_KEY, value: /keys/tls.key}
            - {name: SLOTWISE_METRICS_LISTEN, value: "0.0.0.0:7473"}
          ports:
            - {name: grpc, containerPort: 7471}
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
              command: [slotwise, health, --alive, "localhost:7471"]
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: "1", memory: 1Gi}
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
  name: backend
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: backend}
