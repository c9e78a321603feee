# Bots that KEDA starts for unmet demand, beside the manifests of deploy/kubernetes.
# This has not been run with KEDA: see docs/autoscaling.md.
apiVersion: keda.sh/v1alpha1
kind: ScaledJob
metadata:
  name: bot-on-demand
  namespace: slotwise
spec:
  pollingInterval: 60
  maxReplicaCount: 50
  successfulJobsHistoryLimit: 1
  failedJobsHistoryLimit: 5
  # Editing this file must not delete the bots that are at work.
  rollout: {strategy: gradual}
  # The demand already leaves out what running bots serve, so only pending pods are taken off it.
  scalingStrategy: {strategy: accurate}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: max(slotwise_unmet_demand{pool="default",resource="slots"})
        # The slots of one bot.
        threshold: "4"
  jobTargetRef:
    backoffLimit: 0
    template:
      spec:
        restartPolicy: Never
        automountServiceAccountToken: false
        enableServiceLinks: false
        terminationGracePeriodSeconds: 720
        securityContext:
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: bot
            image: registry.example.com/slotwise:0.1.0
            args: [slotwise, bot, --work-dir, /scratch, --slots, "4", --exit-when-idle, 10m]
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
            resources:
              limits: {cpu: 4000m, memory: 8Gi}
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
