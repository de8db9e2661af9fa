groups:
  - name: toolyard
    rules:
      - alert: ToolyardNotScraped
        expr: absent(toolyard_calls_in_progress) or absent(toolyard_database_up)
        for: 5m
        labels: { severity: critical }
        annotations: { summary: No gateway or no job service is being scraped. }
      - alert: ToolyardDatabaseDown
        expr: max by (namespace) (toolyard_database_up) == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "Postgres does not answer. Running jobs go on, and new ones are refused." }
      - alert: ToolyardBusDown
        expr: max by (namespace) (toolyard_bus_up) == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "NATS does not answer. Running jobs go on, and every call fails." }
      - alert: ToolyardSiteOffline
        expr: max by (namespace, site) (toolyard_workers) == 0 and max by (namespace, site) (toolyard_workspaces) > 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "The site {{ $labels.site }} has workspaces and no executor. Its jobs end when their leases do." }
      - alert: ToolyardSandboxesRefused
        expr: max by (namespace) (toolyard_executor_refusing) == 1
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "An executor's network check fails, so it takes no work. Its log has the cause." }
      - alert: ToolyardCallsFailing
        expr: >-
          sum by (namespace) (rate(toolyard_calls_total{code=~"UNAVAILABLE|NO_WORKER|OUTCOME_UNKNOWN|INTERNAL|BUSY"}[5m]))
          / sum by (namespace) (rate(toolyard_calls_total[5m])) > 0.02
        for: 5m
        labels: { severity: warning }
        annotations: { summary: More than 2% of calls fail through no fault of their callers. }
      - alert: ToolyardSlowReads
        expr: >-
          histogram_quantile(0.9, sum by (namespace, le) (rate(toolyard_call_duration_seconds_bucket{tool="devbox_read_file"}[10m]))) > 2.5
        for: 15m
        labels: { severity: warning }
        annotations: { summary: A tenth of file reads take more than 2.5 s. }
      - alert: ToolyardQueueStuck
        expr: max by (namespace, site) (toolyard_queue_oldest_seconds) > 600
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Jobs at {{ $labels.site }} have waited over ten minutes. Add slots or executors." }
      - alert: ToolyardJobsInterrupted
        expr: sum by (namespace) (increase(toolyard_jobs_ended_total{status="interrupted"}[15m])) > 5
        labels: { severity: warning }
        annotations: { summary: "Jobs are being interrupted. Look for evictions, memory limits and lost nodes." }
      - alert: ToolyardSandboxesNotStarting
        expr: sum by (namespace) (increase(toolyard_sandbox_start_duration_seconds_count{result="failed"}[15m])) > 5
        labels: { severity: warning }
        annotations: { summary: "Sandboxes fail to start. Look at images, quotas and free nodes." }
      - alert: ToolyardAuditBacklog
        expr: max by (namespace) (toolyard_audit_buffer_ratio) > 0.5
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "A gateway's audit buffer is half full. When it is full, calls are refused." }
