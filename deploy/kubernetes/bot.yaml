# A StatefulSet, so that a bot comes back under its own name.
apiVersion: v1
kind: Service
metadata:
  name: bot
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: bot}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: bot
spec:
  replicas: 2
  serviceName: bot
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/component: bot}
  template:
    metadata:
      labels: {app.kubernetes.io/component: bot}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 720
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: bot
          image: slotwise
          args: [slotwise, bot, --work-dir, /scratch]
          env:
            - name: SLOTWISE_TOKEN
              valueFrom: {secretKeyRef: {name: slotwise, key: bot-token}}
            - {name: SLOTWISE_SERVER, value: "api:7470"}
            - {name: SLOTWISE_TLS_CA, value: /trust/ca.pem}
          lifecycle:
            # Drains for ten minutes. The SIGTERM that follows puts the rest back in the queue.
            preStop:
              exec:
                command: [sh, -c, kill -TERM 1 && sleep 600]
          # It offers what these limits allow.
          resources:
            limits: {cpu: "4", memory: 8Gi}
          # It is root so that it can give each submitter an account, which cannot read its token.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: trust, mountPath: /trust, readOnly: true}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - name: trust
          secret: {secretName: slotwise-trust}
        - name: scratch
          emptyDir: {}
