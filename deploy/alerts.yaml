# Example Prometheus alerts. The thresholds are starting points; docs/monitoring.md has the metrics.
groups:
  - name: slotwise
    rules:
      - alert: SlotwisePoolHasNoLeader
        expr: max by (pool) (slotwise_pool_has_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No backend leads the pool {{ $labels.pool }}, so nothing starts there.

      - alert: SlotwiseStateUnreadable
        expr: >-
          time() - max(slotwise_state_read_timestamp_seconds) > 300
          or absent(slotwise_state_read_timestamp_seconds)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No API is up, or none can read the database.

      - alert: SlotwiseCannotStore
        expr: min(slotwise_can_store) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The database is full, read-only, stuck or away. `slotwise status` says which.

      - alert: SlotwiseNoWorker
        expr: max(slotwise_has_worker) == 0 and min(slotwise_can_store) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker is running, so tasks reach no backend.

      - alert: SlotwisePushQueueStalled
        expr: max(slotwise_push_queue_age_seconds) > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Work is not reaching a backend. Check that a worker runs, and read its log.

      - alert: SlotwiseNoBots
        expr: >-
          sum by (pool) (slotwise_bots{state=~"idle|busy"}) == 0
          and sum by (pool) (slotwise_queue_pending) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The pool {{ $labels.pool }} has pending tasks and no bot in service.

      - alert: SlotwiseFarmHasNoBots
        expr: sum(slotwise_bots{state=~"idle|busy"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No pool has a bot in service. See `slotwise bots`.

      - alert: SlotwiseDeadLetters
        expr: max(slotwise_dead_letters) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A backend refused work for good. See `slotwise dead-letters`.

      - alert: SlotwiseUnhealthyBots
        expr: slotwise_bots{state="unhealthy"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Bots of {{ $labels.pool }} took themselves out of service. See `slotwise bots`.

      - alert: SlotwiseLongWait
        expr: slotwise_queue_oldest_wait_seconds > 6 * 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A task has waited over six hours in {{ $labels.queue }}. Ask `slotwise why`.

      - alert: SlotwiseSlowScheduler
        expr: >-
          histogram_quantile(0.99,
            sum by (instance, le) (rate(slotwise_scheduler_session_seconds_bucket[10m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Scheduler sessions on {{ $labels.instance }} take over a second.

      - alert: SlotwiseServerErrors
        expr: sum by (instance) (rate(slotwise_rpc_refusals_total{code="INTERNAL"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls to {{ $labels.instance }} keep failing. Its log has the cause.

      - alert: SlotwiseOverloaded
        expr: >-
          sum by (instance) (rate(slotwise_rpc_refusals_total{code="RESOURCE_EXHAUSTED"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls to {{ $labels.instance }} are turned away, for load or for a limit.
